"""`torch.compile` for the layers of a working copy, which all run one compiled function."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from litpost.errors import require
from litpost.models.tree_attention import TreeAttention
from litpost.models.working_copy import layers_of

# One for each model, kind of layer and gradient mode. Past the limit, torch would stop compiling.
_MOST_VARIANTS = 64


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """For any number of tokens. It rounds alike with and without gradients, so the first KL stays 0."""
    fast = torch.compile(function, dynamic=True, options={"emulate_precision_casts": True})
    return torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS)(fast)


def compile_layers(model: PreTrainedModel) -> None:
    layers = layers_of(model)
    require(layers, f"compile_layers cannot apply: {type(model).__name__} marks no layers.")
    for layer in layers:
        layer.forward = partial(_forward, layer)


def _forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    # The sampler brings attention of its own, and swaps parts of the layer.
    if type(attention := kwargs["litpost_attention"]) is not TreeAttention:
        return type(layer).forward(layer, *args, **kwargs)
    kwargs["litpost_attention"] = torch.compiler.disable(attention.__call__)
    # The compiler would read past a working copy's casts, so it is given them as the weights.
    lazy = {module: module._parameters for module in layer.modules()}
    try:
        for module, weights in lazy.items():
            module._parameters = {name: weights[name] for name in weights}
        return compiled(type(layer).forward)(layer, *args, **kwargs)
    finally:
        for module, weights in lazy.items():
            module._parameters = weights
