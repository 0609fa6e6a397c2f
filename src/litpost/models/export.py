"""Writes a model that plain Transformers loads, or an adapter that peft loads."""

import copy
import shutil
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors import SafetensorError
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from litpost.errors import UsageError, require, require_local
from litpost.models.card import Provenance, write_card
from litpost.models.loading import is_classifier
from litpost.models.lora import adapted_layers, save_adapter
from litpost.models.merging import merged_copy
from litpost.models.reactive import ReactiveModel

_STAGING = ".export-"


def export(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    stop_ids: Iterable[int],
    provenance: Provenance,
    folder: str | PathLike,
    merge: bool = True,
) -> list[str]:
    """Returns the names of its files. A failed write leaves `folder` as it was."""
    folder = Path(folder).expanduser()
    check_destination(folder, merge)
    require(
        not (adapted_layers(model) and str(folder.resolve()) == provenance.base),
        f"Cannot export to {folder}: it is the adapter's base, without which no checkpoint can be used.",
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for left_by_a_kill in folder.glob(f"{_STAGING}*"):
            shutil.rmtree(left_by_a_kill)
        with TemporaryDirectory(dir=folder, prefix=_STAGING) as staging:
            if merge:
                _save_whole(model, staging)
            else:
                save_adapter(model, staging)
            save_text_files(model, tokenizer, stop_ids, Path(staging))
            task = "SequenceClassification" if is_classifier(model) else "CausalLM"
            kind = (
                "ReactiveModel"
                if isinstance(model, ReactiveModel)
                else f"Auto{'' if merge else 'Peft'}ModelFor{task}"
            )
            write_card(provenance, kind, Path(staging), folder)
            return _move(Path(staging), folder)
    except (OSError, SafetensorError) as error:
        raise UsageError(f"Cannot export to {folder}: {error}") from error


def check_destination(folder: Path, merge: bool) -> None:
    require_local(folder)
    require(folder.is_dir() or not folder.exists(), f"Cannot export to {folder}: it is a file, not a folder.")
    require(
        not (merge and (folder / "adapter_config.json").exists()),
        f"Cannot export a model to {folder}: it holds an adapter.",
    )
    require(
        merge or not (folder / "config.json").exists(),
        f"Cannot export an adapter to {folder}: it holds a whole model.",
    )


def save_text_files(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, stop_ids: Iterable[int], folder: Path
) -> None:
    """The tokenizer, the chat template and a language model's stop ids."""
    if model.can_generate():
        generation_config = copy.deepcopy(model.generation_config)
        generation_config.eos_token_id = list(stop_ids) or None
        generation_config.to_json_file(folder / "generation_config.json")
    tokenizer.save_pretrained(folder)


def _save_whole(model: PreTrainedModel, folder: str) -> None:
    stand_in = merged_copy(model) if adapted_layers(model) else copy.copy(model)
    if model.can_generate():
        # Transformers refuses to save settings that it finds inconsistent, as published ones can be.
        stand_in.generation_config = GenerationConfig()
    stand_in.save_pretrained(folder)


def _move(staging: Path, folder: Path) -> list[str]:
    names = sorted(path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file())
    # Left by an earlier export, these would be loaded in place of what was just written.
    replaced = {"model.safetensors", "model.safetensors.index.json"} if "config.json" in names else set()
    for name in (replaced | {"chat_template.jinja"}) - set(names):
        (folder / name).unlink(missing_ok=True)
    for name in sorted(names, key=lambda name: name == "training.json"):  # Last: it vouches for the rest.
        (folder / name).parent.mkdir(exist_ok=True)
        (staging / name).replace(folder / name)
    return names
