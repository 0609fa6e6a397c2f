"""Faster linear layers for decoding on x86 CPUs."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn


@contextmanager
def prepacked(model: nn.Module, rows: int) -> Iterator[None]:
    """Lays the weights out for oneDNN once. Otherwise each product does, which for few rows is much of it."""
    layers = [module for module in model.modules() if type(module) is nn.Linear and _can_prepack(module)]
    for layer in layers:
        weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), rows)
        layer.forward = partial(_linear, weight, layer.bias)  # type: ignore[method-assign]
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _can_prepack(layer: nn.Linear) -> bool:
    is_x86 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith(
        "AVX"
    )
    if not is_x86 or not layer.weight.is_cpu or "forward" in vars(layer):
        return False
    dtype = layer.weight.dtype
    return dtype == torch.float32 or (
        dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
