"""Metrics that come out the same however the work was split."""

import torch
from torch import Tensor
from torchmetrics import MeanMetric

from litpost.distributed import Ranks


class Means:
    """Weighted means by name. Ranks may record different names, or nothing at all."""

    def __init__(self) -> None:
        self._metrics: dict[str, MeanMetric] = {}

    def add(self, name: str, values: Tensor | float | list[float]) -> None:
        """Each element counts once. Nothing here waits for the device."""
        values = torch.as_tensor(values).detach().float()
        if name not in self._metrics:
            self._metrics[name] = _mean_metric().to(values.device)
        self._metrics[name].update(values.to(self._metrics[name].device))

    def collect(self, ranks: Ranks) -> dict[str, float]:
        """The means over all ranks since the last call. All ranks must call it."""
        parts = {
            name: (float(metric.compute()), weight)
            for name, metric in self._metrics.items()
            if (weight := float(metric.weight))
        }
        self._metrics = {}
        # One gather in place of torchmetrics' own sync, which hangs unless every rank has every name.
        merged: dict[str, MeanMetric] = {}
        for rank_parts in ranks.gather(parts):
            for name, (mean, weight) in rank_parts.items():
                merged.setdefault(name, _mean_metric()).update(mean, weight)
        return {name: float(merged[name].compute()) for name in sorted(merged)}


def _mean_metric() -> MeanMetric:
    return MeanMetric(nan_strategy="disable", sync_on_compute=False)
