"""The same arithmetic in fewer passes over memory, for the modules of a working copy."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from litpost.models.lora import adapted_layers, is_plain_lora
from litpost.models.norms import fuse_norms


def use_shortcuts(model: nn.Module) -> None:
    fuse_norms(model)
    for module in model.modules():
        if type(module) is NewGELUActivation and "forward" not in vars(module):
            module.forward = partial(nn.functional.gelu, approximate="tanh")  # type: ignore[method-assign]
    for layer in adapted_layers(model).values():
        if is_plain_lora(layer) and "forward" not in vars(layer):
            layer.forward = partial(_adapted, layer, layer.active_adapters[0])


def _adapted(layer: Any, name: str, inputs: Tensor) -> Tensor:
    """Scales the narrow product, and adds the wide one as it is made."""
    rows, down, up = (
        inputs.reshape(-1, inputs.shape[-1]),
        layer.lora_A[name].weight,
        layer.lora_B[name].weight,
    )
    narrow = nn.functional.linear(layer.lora_dropout[name](rows).to(down.dtype), down) * layer.scaling[name]
    outputs = layer.base_layer(rows)
    outputs.addmm_(narrow.to(outputs.dtype), up.T.to(outputs.dtype))
    return outputs.view(*inputs.shape[:-1], outputs.shape[-1])
