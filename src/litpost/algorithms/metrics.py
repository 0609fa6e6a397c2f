"""Metrics that come out the same however the work was split."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import MeanMetric

from litpost.distributed import Ranks

Values = Tensor | np.ndarray | float | list[float]


class Means:
    """Weighted means by name. Ranks may record different names, or nothing at all."""

    def __init__(self) -> None:
        self._metrics: dict[str, Any] = {}

    def add(self, name: str, values: Values) -> None:
        """Each element counts once. Nothing here waits for the device."""
        values = torch.as_tensor(values, dtype=torch.float32).detach()
        if name not in self._metrics:
            # Under `bf16-true` the default type is bf16, in which a count stops at 256.
            metric = MeanMetric(nan_strategy="disable").set_dtype(torch.float32)
            self._metrics[name] = metric.to(values.device)
        self._metrics[name].update(values.to(self._metrics[name].device))

    def collect(self, ranks: Ranks) -> dict[str, float]:
        """The means over all ranks since the last call; NaN for a mean of nothing. All ranks must call it."""
        parts = {name: (float(each.mean_value), float(each.weight)) for name, each in self._metrics.items()}
        for metric in self._metrics.values():
            metric.reset()  # The name stays, or Lightning would log its last value again.
        # One gather in place of torchmetrics' own sync, which hangs unless every rank has every name.
        shares = ranks.gather(parts)
        means = {}
        for name in sorted({name for share in shares for name in share}):
            totals, weights = zip(*(share[name] for share in shares if name in share), strict=True)
            means[name] = sum(totals) / sum(weights) if any(weights) else math.nan
        return means
