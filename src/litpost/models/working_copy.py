"""The copy of a model that does the arithmetic.

The user's model keeps its fp32 weights and stays an ordinary Transformers model. The working copy has the
same structure with weights in the compute type, cast once per update instead of once per use, and sends
its gradients to the originals. In fp32 the two share their weights.
"""

import copy
import re
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from litpost.errors import require


class WorkingCopy:
    def __init__(self, source: PreTrainedModel, dtype: torch.dtype) -> None:
        kept = [*(source._keep_in_fp32_modules_strict or ())]
        if dtype == torch.float16:
            kept += source._keep_in_fp32_modules or ()
        # Validation runs in inference mode, whose tensors training could neither update nor save.
        with torch.inference_mode(False):
            self._casts: dict[nn.Parameter, Tensor] = {
                weight: weight.detach().to(dtype)
                for name, weight in source.named_parameters()
                if weight.dtype != dtype and not any(re.search(pattern, name) for pattern in kept)
            }
            self.model = sharing_weights(source).eval()
        for module in self.model.modules():
            if any(weight in self._casts for weight in module._parameters.values()):
                module._parameters = _CastWeights(module._parameters, self._casts)

    @torch.no_grad()
    def refresh(self) -> None:
        """Catch up with the source's weights."""
        for weight, cast in self._casts.items():
            cast.copy_(weight)

    def checkpoint_layers(self) -> None:
        """Recompute each layer in the backward pass. Transformers' own switch would need train mode."""
        layers = [module for module in self.model.modules() if isinstance(module, GradientCheckpointingLayer)]
        require(
            layers, f"activation_checkpointing cannot apply: {type(self.model).__name__} marks no layers."
        )
        for layer in layers:
            layer.gradient_checkpointing = False
            layer.forward = partial(_checkpointed, layer.forward)


def sharing_weights(model: PreTrainedModel) -> PreTrainedModel:
    """A copy of the modules and the config that holds the very same tensors."""
    loose = (each for module in model.modules() for each in vars(module).values() if isinstance(each, Tensor))
    return copy.deepcopy(model, {id(each): each for each in (*model.parameters(), *model.buffers(), *loose)})


def _checkpointed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


class _CastWeights(dict):
    """A module's parameters, which `module.weight` reads as their casts."""

    def __init__(self, weights: dict[str, Any], casts: dict[nn.Parameter, Tensor]) -> None:
        super().__init__(weights)
        self.casts = casts

    def __getitem__(self, name: str) -> Tensor | None:
        weight = super().__getitem__(name)
        cast = self.casts.get(weight)
        if cast is None:
            return weight
        # Linked where it is used, so that its gradient is reduced and freed while the backward pass goes on.
        return _AlreadyCast.apply(weight, cast) if weight.requires_grad and torch.is_grad_enabled() else cast


class _AlreadyCast(torch.autograd.Function):
    """`weight.to(cast.dtype)` with the result known."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, cast: Tensor) -> Tensor:
        return cast.view_as(cast)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
