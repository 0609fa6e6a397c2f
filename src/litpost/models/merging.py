"""An adapter folded into the weights that it adapts."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from transformers import PreTrainedModel

from litpost.models.copies import copy_with
from litpost.models.lora import adapted_layers, is_plain_lora


@torch.no_grad()
def merged_copy(model: PreTrainedModel) -> PreTrainedModel:
    """A plain fp32 model on the CPU that computes what `model` does with its adapter."""
    model = copy_with(model, lambda weight: nn.Parameter(weight.to("cpu", torch.float32, copy=True))).cpu()
    for layer in adapted_layers(model).values():
        base = layer.get_base_layer()
        if isinstance(base, nn.Linear | nn.Embedding):  # Merging into a tied weight would change its twin.
            base.weight = nn.Parameter(base.weight.clone())
    _unwrap(model)
    model.name_or_path = ""  # It is no longer that model, which a new adapter would name as its base.
    vars(model).pop("peft_config", None)
    model._hf_peft_config_loaded = False
    head = model.get_output_embeddings()
    if head is not None and head.weight is not model.get_input_embeddings().weight:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model


def _unwrap(parent: nn.Module) -> None:
    for name, child in parent.named_children():
        if unload := getattr(child, "unload_and_optionally_merge_module", None):
            setattr(parent, name, unload(merge=True, safe_merge=False, adapter_names=None))
        elif hasattr(child, "lora_A"):
            child.merge()  # type: ignore[operator]
            setattr(parent, name, child.base_layer)
        else:
            _unwrap(child)


@contextmanager
def merged_layers(working_copy: nn.Module, source: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """For a while, plain layers stand in for the working copy's LoRA layers. DoRA's stay as they are."""
    layers = {name: layer for name, layer in adapted_layers(working_copy).items() if is_plain_lora(layer)}
    try:
        for name, layer in layers.items():
            original = source.get_submodule(name)
            with torch.autocast(layer.base_layer.weight.device.type, enabled=False):
                delta = original.get_delta_weight(layer.active_adapters[0])  # type: ignore[operator]
            plain = copy.copy(layer.base_layer)
            weight = delta.add_(original.weight).to(dtype).contiguous()
            plain._parameters = {"weight": weight, "bias": layer.base_layer.bias}
            working_copy.set_submodule(name, plain)
        yield
    finally:
        for name, layer in layers.items():
            working_copy.set_submodule(name, layer)
