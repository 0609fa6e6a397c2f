"""The actor without its weights, so that a checkpoint can be exported with no config and no code."""

import json
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    GenerationConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from litpost.checkpoints.files import read_checkpoint
from litpost.checkpoints.pieces import joined
from litpost.checkpoints.record import Record
from litpost.checkpoints.settings import readable
from litpost.errors import UsageError, require
from litpost.models.card import Provenance
from litpost.models.digests import weights_digest
from litpost.models.export import export, save_text_files
from litpost.models.loading import hub_options, is_classifier, load_tokenizer
from litpost.models.lora import adapted_layers, adapter_of
from litpost.models.roles import load_trainable

_ADAPTER = "adapter"


def frozen_digest(model: torch.nn.Module) -> str | None:
    """Of the weights that a checkpoint leaves out. peft's idle copy of a replaced module is not one."""
    frozen = [
        (name, weight)
        for name, weight in model.named_parameters()
        if not weight.requires_grad and ".original_module." not in f".{name}"
    ]
    return weights_digest(frozen) if frozen else None


def blueprint(
    actor: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    stop_ids: Iterable[int],
    base: str,
    frozen: str | None,
) -> dict[str, Any]:
    with TemporaryDirectory() as name:
        folder = Path(name)
        actor.config.to_json_file(folder / "config.json")
        save_text_files(actor, tokenizer, stop_ids, folder)
        if adapted_layers(actor):
            adapter_of(actor)[1].save_pretrained(folder / _ADAPTER)
        files = {
            path.relative_to(folder).as_posix(): path.read_bytes()
            for path in folder.rglob("*")
            if path.is_file()
        }
    return {"files": files, "is_classifier": is_classifier(actor), "base": base, "frozen": frozen}


def export_checkpoint(
    path: str | PathLike, folder: str | PathLike, merge: bool = True, base: str | None = None
) -> list[str]:
    """`base` is where the starting model is now. Only a checkpoint that left weights out needs it."""
    checkpoint = read_checkpoint(path)
    record = Record.of(checkpoint)
    plan = record.actor
    weights = {
        name.removeprefix("actor."): joined(weight)
        for name, weight in checkpoint["state_dict"].items()
        if name.startswith("actor.")
    }
    require(base is None or plan["frozen"], "--base cannot apply: the checkpoint holds all of the weights.")
    require(
        not plan.get("has_remote_code"),
        "The model has code of its own. Export it with ExportModel, or module.export.",
    )
    with TemporaryDirectory() as name, hub_options(False, plan["base"], plan.get("revision")):
        files = _unpacked(plan["files"], Path(name))
        require(
            merge or (files / _ADAPTER).exists(),
            "There is no adapter to export: the run trained full weights.",
        )
        model = (
            _on_its_base(plan, files, base, weights)
            if plan["frozen"]
            else _from_weights(plan, files, weights)
        )
        stop_ids: list[int] = []
        if model.can_generate():
            settings = json.loads((files / "generation_config.json").read_text(encoding="utf-8"))
            model.generation_config = GenerationConfig.from_dict(settings)
            stop_ids = settings.get("eos_token_id") or []
        provenance = Provenance(
            record.models["algorithm"], checkpoint["global_step"], plan["base"], readable(record.settings)
        )
        return export(model, load_tokenizer(files, files), stop_ids, provenance, folder, merge)


def _unpacked(files: Mapping[str, bytes], folder: Path) -> Path:
    for name, content in files.items():
        path = (folder / name).resolve()
        require(path.is_relative_to(folder.resolve()), f"The checkpoint names a file outside itself: {name}")
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
    return folder


def _from_weights(plan: dict[str, Any], files: Path, weights: dict[str, Tensor]) -> PreTrainedModel:
    auto = AutoModelForSequenceClassification if plan["is_classifier"] else AutoModelForCausalLM
    with torch.device("meta"):
        model = auto.from_config(
            AutoConfig.from_pretrained(files, trust_remote_code=False), trust_remote_code=False
        )
    model.load_state_dict(weights, assign=True)
    model.tie_weights()
    return model


def _on_its_base(
    plan: dict[str, Any], files: Path, base: str | None, weights: dict[str, Tensor]
) -> PreTrainedModel:
    advice = "The checkpoint leaves out frozen weights. Give the model that the run started from as --base."
    require(base or plan["base"], advice)
    lora: Any = None
    if (files / _ADAPTER).exists():
        from peft import LoraConfig

        lora = LoraConfig.from_pretrained(str(files / _ADAPTER))
        lora.base_model_name_or_path, lora.inference_mode = None, False
        lora.modules_to_save = _matching(lora.modules_to_save, weights)
    try:
        model = load_trainable(base or plan["base"], "starting model", lora, plan["is_classifier"])
    except UsageError as error:
        raise UsageError(f"{str(error).removesuffix('.')}. {advice}") from error
    for name, weight in model.named_parameters():
        weight.requires_grad_(name in weights)
    require(frozen_digest(model) == plan["frozen"], f"{base or plan['base']} has other weights. {advice}")
    require(not model.load_state_dict(weights, strict=False).unexpected_keys, advice)
    model.config = AutoConfig.from_pretrained(files, trust_remote_code=False)
    return model


def _matching(modules: list[str] | None, weights: dict[str, Tensor]) -> list[str] | None:
    """peft lists every name that a classifier's head may have, and a new adapter may list only real ones."""
    return [each for each in modules or () if any(f".{each}." in f".{name}" for name in weights)] or None
