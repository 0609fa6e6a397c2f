"""Metrics that come out the same however the work was split."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from litpost.distributed import Ranks

Values = Tensor | np.ndarray | float | list[float]


class Means:
    """Weighted means by name. Ranks may record different names, or nothing at all."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[Any, int]] = {}

    def add(self, name: str, values: Values) -> None:
        """Each element counts once. Nothing here waits for the device."""
        flat = (
            values.detach().float().flatten()
            if isinstance(values, Tensor)
            else np.ravel(values).astype(float)
        )
        total, count = self._sums.get(name, (0.0, 0))
        self._sums[name] = total + flat.sum(), count + len(flat)

    def collect(self, ranks: Ranks) -> dict[str, float]:
        """The means over all ranks since the last call; NaN for a mean of nothing. All ranks must call it."""
        parts = {name: (float(total), count) for name, (total, count) in self._sums.items()}
        self._sums = dict.fromkeys(parts, (0.0, 0))  # The names stay, or callbacks would read old values.
        # One gather. torchmetrics would hang unless every rank had every name.
        shares = ranks.gather(parts)
        means = {}
        for name in sorted({name for share in shares for name in share}):
            totals, weights = zip(*(share[name] for share in shares if name in share), strict=True)
            means[name] = sum(totals) / sum(weights) if any(weights) else math.nan
        return means
