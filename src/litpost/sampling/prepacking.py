"""Faster linear layers for decoding on x86 CPUs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class Projection:
    """Linear layers on one input as one product, with what is often done to its result.

    On x86 the weights are laid out for oneDNN once. Otherwise each product does that, which for few rows
    is much of its time.
    """

    def __init__(self, layers: Sequence[nn.Linear], rows: int) -> None:
        self.weight = _joined([each.weight for each in layers])
        self.bias = None if layers[0].bias is None else _joined([each.bias for each in layers])
        self.is_packed = _can_prepack(self.weight)
        if self.is_packed:
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, rows)
            self._unary = torch.ops.mkldnn._linear_pointwise.default
            self._binary = torch.ops.mkldnn._linear_pointwise.binary

    def __call__(self, inputs: Tensor) -> Tensor:
        if self.is_packed:
            return self._unary(inputs, self.weight, self.bias, "none", [], "")
        return nn.functional.linear(inputs, self.weight, self.bias)

    def silu(self, inputs: Tensor) -> Tensor:
        if self.is_packed:
            return self._unary(inputs, self.weight, self.bias, "swish", [], "")
        return nn.functional.silu(self(inputs), inplace=True)

    def times(self, inputs: Tensor, other: Tensor) -> Tensor:
        if self.is_packed:
            return self._binary(inputs, other, self.weight, self.bias, "mul")
        return self(inputs).mul_(other)

    def plus(self, inputs: Tensor, other: Tensor) -> Tensor:
        if self.is_packed:
            return self._binary(inputs, other, self.weight, self.bias, "add")
        return self(inputs).add_(other)


@contextmanager
def prepacked(model: nn.Module, rows: int) -> Iterator[None]:
    layers = [
        each
        for each in model.modules()
        if type(each) is nn.Linear and "forward" not in vars(each) and _can_prepack(each.weight)
    ]
    for layer in layers:
        layer.forward = Projection([layer], rows)  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _joined(weights: Sequence[Tensor]) -> Tensor:
    return (torch.cat(list(weights)) if len(weights) > 1 else weights[0]).detach()


def _can_prepack(weight: Tensor) -> bool:
    is_x86 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith(
        "AVX"
    )
    if not is_x86 or not weight.is_cpu:
        return False
    return weight.dtype == torch.float32 or (
        weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
