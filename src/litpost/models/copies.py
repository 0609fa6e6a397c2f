"""Copies of a model that share what they can with it."""

import copy
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def copy_with(model: ModuleT, replace: Callable[[nn.Parameter], nn.Parameter]) -> ModuleT:
    """A copy of the modules and the config, with `replace(weight)` for each weight."""
    return copy.deepcopy(model, {id(weight): replace(weight) for weight in model.parameters()})


def sharing_weights(model: ModuleT) -> ModuleT:
    """A copy of the modules and the config that holds the very same tensors."""
    loose = (each for module in model.modules() for each in vars(module).values() if isinstance(each, Tensor))
    return copy.deepcopy(model, {id(each): each for each in (*model.parameters(), *model.buffers(), *loose)})


def frozen_copy(model: ModuleT, share_frozen: bool = False) -> ModuleT:
    """A copy that takes no gradient, in bf16 where that loses nothing."""

    def freeze(weight: nn.Parameter) -> nn.Parameter:
        if share_frozen and not weight.requires_grad:
            return weight
        return nn.Parameter(narrowed(weight.detach().clone()), requires_grad=False)

    return copy_with(model, freeze)


def trainable_copy(model: ModuleT, share_frozen: bool = False) -> ModuleT:
    return copy_with(
        model, lambda weight: weight if share_frozen and not weight.requires_grad else copy.deepcopy(weight)
    )


def narrowed(values: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """In `dtype` if that is exact, as it is for weights that came from a checkpoint of that type."""
    narrow = values.to(dtype)
    return narrow if values.is_meta or torch.equal(narrow.to(values.dtype), values) else values
