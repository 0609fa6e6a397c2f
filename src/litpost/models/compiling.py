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

_SETTINGS = {
    "recompile_limit": 64,  # One for each model, kind of layer and gradient mode.
    "skip_nnmodule_hook_guards": False,  # Transformers hooks the routers only when it first needs them.
    "optimize_ddp": False,  # Reductions already overlap, between layers.
}


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """For any number of tokens. It rounds alike with and without gradients, so the first KL stays 0."""
    fast = torch.compile(function, dynamic=True, options={"emulate_precision_casts": True})
    return torch._dynamo.config.patch(_SETTINGS)(fast)


def compile_layers(model: PreTrainedModel) -> None:
    layers = layers_of(model)
    require(layers, f"compile_layers cannot apply: {type(model).__name__} marks no layers.")
    require(
        not any("forward" in vars(layer) for layer in layers),
        "compile_layers cannot apply: a layer's forward has been replaced.",
    )
    for layer in layers:
        layer.forward = partial(_forward, layer)


def _forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    # The sampler brings attention of its own, and swaps parts of the layer.
    if type(attention := kwargs.get("litpost_attention")) is not TreeAttention:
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
