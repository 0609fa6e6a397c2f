"""LoRA adapters, which peft puts into a Transformers model in place. peft is imported only for them."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from litpost.errors import UsageError, require
from litpost.models.loading import is_classifier
from litpost.seeding import Purpose, derive_seed, seeded_torch

DEFAULTS: dict[str, Any] = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
# Others need data, or change the base in a way that loading the adapter would not repeat.
_REPEATABLE_STARTS = (True, False, "gaussian", "orthogonal", "pissa", "olora")


def adapted_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def is_plain_lora(layer: Any) -> bool:
    """Whether an adapted layer only adds a product of two matrices to a linear layer's output."""
    is_linear = type(layer).__name__ == "Linear" and type(layer.base_layer) in (nn.Linear, Conv1D)
    return is_linear and not layer.lora_variant


def adapter_of(model: PreTrainedModel) -> tuple[str, Any]:
    """The name and the `LoraConfig` of the model's one adapter."""
    [(name, config)] = model.peft_config.items()
    return name, config


def lora_config(settings: Any) -> Any:
    """From `LoraConfig`'s arguments, or a copy of one."""
    from peft import LoraConfig

    if isinstance(settings, LoraConfig):
        return copy.deepcopy(settings)
    require(
        isinstance(settings, Mapping),
        f"lora must be true, a LoraConfig or its arguments, or an adapter's folder; got {settings!r:.60}.",
    )
    known = inspect.signature(LoraConfig).parameters
    for name in settings.keys() - known.keys():
        close = get_close_matches({"rank": "r"}.get(name, name), known, n=1, cutoff=0.5)
        raise UsageError(f"lora has no option {name!r}." + (f" Did you mean {close[0]!r}?" if close else ""))
    with _blamed("use these lora settings"):
        return LoraConfig(**DEFAULTS | dict(settings))


def add_adapter(model: PreTrainedModel, config: Any, task: str | None) -> None:
    """Freezes the model and gives it a new adapter."""
    from peft import get_peft_model

    require(config.task_type in (None, task), f"lora's task_type cannot apply: here it is {task}.")
    require(
        config.init_lora_weights in _REPEATABLE_STARTS,
        f"lora's init_lora_weights must be one of {', '.join(map(str, _REPEATABLE_STARTS))}.",
    )
    names = [f".{name}" for name, _ in (*model.named_modules(), *model.named_parameters())]
    for option in ("target_modules", "modules_to_save"):  # peft is content if any one entry matches.
        for entry in () if isinstance(entries := getattr(config, option), str) else entries or ():
            is_found = entry == "all-linear" or any(name.endswith(f".{entry}") for name in names)
            require(is_found, f"lora's {option} has {entry!r}, but no module of the model is called that.")
    config.task_type = task
    config.fan_in_fan_out = any(isinstance(module, Conv1D) for module in model.modules())
    with _blamed("use these lora settings"), seeded_torch(derive_seed(Purpose.NEW_WEIGHTS)):
        get_peft_model(model, config)
    check_adapter(model)


def load_adapter(model: PreTrainedModel, source: str) -> None:
    from peft import PeftConfig, PeftModel

    with _blamed(f"load the adapter {source!r}"):
        task = PeftConfig.from_pretrained(source).task_type
        require(
            task != ("CAUSAL_LM" if is_classifier(model) else "SEQ_CLS"), "it is for another kind of model."
        )
        PeftModel.from_pretrained(model, source, is_trainable=True, strict_adapter_check="error")
    check_adapter(model)


def check_adapter(model: PreTrainedModel) -> None:
    """Refuses the kinds that need peft's own wrapper around each call, which litpost does not go through."""
    configs, layers = list(getattr(model, "peft_config", {}).values()), adapted_layers(model).values()
    require(
        len(configs) == 1 and configs[0].peft_type == "LORA", "The model must have one adapter, of type LoRA."
    )
    is_variant = any(layer.lora_variant for layer in layers) and not configs[0].use_dora
    require(
        not (is_variant or configs[0].layer_replication or configs[0].lora_bias),
        "Of LoRA's variants, only rsLoRA and DoRA are supported.",
    )
    require(
        not any(layer.merged or layer.disable_adapters for layer in layers),
        "The adapter must be neither merged nor disabled.",
    )


def unfreeze_adapter(model: PreTrainedModel) -> None:
    """peft loads an adapter frozen unless it is told otherwise."""
    from peft.functional import set_requires_grad

    check_adapter(model)
    if not any(weight.requires_grad for name, weight in model.named_parameters() if ".lora_" in name):
        set_requires_grad(model, adapter_of(model)[0])


def drop_idle_layers(model: nn.Module) -> None:
    """Takes out the adapter layers that add exactly nothing, as new ones do."""
    for name, layer in adapted_layers(model).items():
        if is_plain_lora(layer) and not any(weight.any() for weight in layer.lora_B.parameters()):
            model.set_submodule(name, layer.base_layer)


def save_adapter(model: PreTrainedModel, folder: str) -> None:
    """The files that `PeftModel.save_pretrained` would write."""
    from peft.functional import get_peft_model_state_dict

    name, config = adapter_of(model)
    weights = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    weights = {f"base_model.model.{key}": value.contiguous().clone() for key, value in weights.items()}
    save_file(weights, Path(folder, "adapter_model.safetensors"), metadata={"format": "pt"})
    config = copy.deepcopy(config)
    config.inference_mode = True
    if (base := config.base_model_name_or_path) and Path(base).is_dir():
        config.base_model_name_or_path = str(Path(base).resolve())
    config.save_pretrained(folder)


@contextmanager
def _blamed(action: str) -> Iterator[None]:
    try:
        yield
    except (OSError, TypeError, ValueError, RuntimeError, SafetensorError) as error:
        raise UsageError(f"Cannot {action}: {' '.join(str(error).split()):.400}") from error
