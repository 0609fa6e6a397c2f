"""The copy of a model that does the arithmetic.

The user's model keeps its fp32 weights and stays an ordinary Transformers model. The working copy has the
same structure with weights in the compute type, cast once per update instead of once per use, and sends
its gradients to the originals. In fp32 the two share their weights.
"""

import operator
import re
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from litpost.errors import require
from litpost.models.copies import narrowed, sharing_weights

_PIECE_ON_CPU = 1 << 18


class Casts:
    """Weights in the compute type, each cast when it is first used. Without `keep`, at every use."""

    def __init__(self, dtype: torch.dtype, keep: bool = True) -> None:
        self.dtype = dtype
        self.keep = keep
        self.are_stale = False
        self.adds_in_place = False
        self._kept: dict[nn.Parameter, Tensor] = {}

    def of(self, weight: nn.Parameter) -> Tensor:
        if (cast := self._kept.get(weight)) is None:
            # Validation runs in inference mode, whose tensors training could neither update nor save.
            with torch.inference_mode(False):
                cast = weight.detach().to(self.dtype)
            if self.keep:
                self._kept[weight] = cast
        return cast

    @torch.no_grad()
    def catch_up(self) -> None:
        if self.are_stale:
            for weight, cast in self._kept.items():
                cast.copy_(weight)
            self.are_stale = False

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def fp32_weights(model: PreTrainedModel, dtype: torch.dtype) -> set[nn.Parameter]:
    """Those that the model asks to keep in fp32 when it computes in `dtype`."""
    kept = [*(model._keep_in_fp32_modules_strict or ())]
    if dtype == torch.float16:
        kept += model._keep_in_fp32_modules or ()
    return {
        weight
        for name, weight in model.named_parameters()
        if any(re.search(pattern, name) for pattern in kept)
    }


def castable_weights(model: PreTrainedModel, dtype: torch.dtype) -> list[nn.Parameter]:
    kept = fp32_weights(model, dtype)
    return [weight for weight in model.parameters() if weight.dtype != dtype and weight not in kept]


def layers_of(model: PreTrainedModel) -> list[GradientCheckpointingLayer]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def narrow_frozen_weights(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Stores matrices in the compute type where that loses nothing, so that they need no cast beside them."""
    for weight in castable_weights(model, dtype):
        if not weight.requires_grad and weight.squeeze().ndim > 1:
            weight.data = narrowed(weight.data, dtype)


class WorkingCopy:
    """Whatever uses the weights of `model` goes through `call`, which sharding replaces."""

    def __init__(self, source: PreTrainedModel, casts: Casts) -> None:
        self.call: Callable[[Callable[[], Any]], Any] = operator.call
        castable = set(castable_weights(source, casts.dtype))
        with torch.inference_mode(False):
            self.model = sharing_weights(source).eval()
        for module in self.model.modules():
            if names := {name for name, weight in module._parameters.items() if weight in castable}:
                module._parameters = _CastWeights(module._parameters, names, casts)

    def checkpoint_layers(self) -> None:
        """Recompute each layer in the backward pass. Transformers' own switch would need train mode."""
        layers = layers_of(self.model)
        require(
            layers, f"activation_checkpointing cannot apply: {type(self.model).__name__} marks no layers."
        )
        for layer in layers:
            layer.gradient_checkpointing = False
            layer.forward = partial(_checkpointed, layer.forward)


def _checkpointed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


class _CastWeights(dict):
    """A module's parameters, which `module.weight` reads as their casts."""

    def __init__(self, weights: dict[str, Any], cast_names: set[str], casts: Casts) -> None:
        super().__init__(weights)
        self.cast_names = cast_names
        self.casts = casts

    def __getitem__(self, name: str) -> Tensor | None:
        weight = super().__getitem__(name)
        if name not in self.cast_names:
            return weight
        cast = self.casts.of(weight)
        # Linked where it is used, so that its gradient is reduced and freed while the backward pass goes on.
        is_trained = weight.requires_grad and torch.is_grad_enabled()
        return _AlreadyCast.apply(weight, cast, self.casts) if is_trained else cast


class _AlreadyCast(torch.autograd.Function):
    """`weight.to(cast.dtype)` with the result known."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, cast: Tensor, casts: Casts) -> Tensor:
        ctx.weight, ctx.casts = weight, casts
        return cast.view_as(cast)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, None]:
        is_hooked = ctx.weight._backward_hooks or ctx.weight._post_accumulate_grad_hooks
        # On CUDA, DDP's stream waits only for a gradient that autograd hands on.
        if not ctx.casts.adds_in_place or is_hooked or not gradient.is_cpu:
            return gradient, None, None
        _add_gradient(ctx.weight, gradient)
        return None, None, None  # DDP's hook on the weight still runs, and reads its `grad`.


def _add_gradient(weight: Tensor, gradient: Tensor) -> None:
    """Autograd would first make an fp32 copy of it, and another for a tied weight."""
    if weight.grad is None:
        weight.grad = torch.empty_like(weight).copy_(gradient)
    elif (pieces := weight.numel() // _PIECE_ON_CPU) < 2:
        weight.grad.add_(gradient)
    else:  # The operand is converted whole before it is added, so give pieces that stay in cache.
        for total, part in zip(weight.grad.chunk(pieces), gradient.chunk(pieces), strict=True):
            total.add_(part)
