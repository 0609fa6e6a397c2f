"""Writes a model that plain Transformers loads, or an adapter that peft loads."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from litpost.errors import require
from litpost.models.lora import adapted_layers, save_adapter
from litpost.models.merging import merged_copy


def export_model(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    stop_ids: Iterable[int],
    folder: str | PathLike,
) -> None:
    """Weights with any adapter merged, config, tokenizer, chat template and a language model's stop ids."""
    folder = Path(folder).expanduser()
    require(
        not (folder / "adapter_config.json").exists(),
        f"Cannot export a model to {folder}: it holds an adapter.",
    )
    with _staged(folder) as staging:
        stand_in = merged_copy(model) if adapted_layers(model) else copy.copy(model)
        if model.can_generate():
            # Transformers refuses to save settings that it finds inconsistent, as published ones can be.
            stand_in.generation_config = GenerationConfig()
        stand_in.save_pretrained(staging)
        if model.can_generate():
            generation_config = copy.deepcopy(model.generation_config)
            generation_config.eos_token_id = list(stop_ids) or None
            generation_config.to_json_file(Path(staging, "generation_config.json"))
        tokenizer.save_pretrained(staging)


def export_adapter(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: str | PathLike
) -> None:
    folder = Path(folder).expanduser()
    require(
        not (folder / "config.json").exists(),
        f"Cannot export an adapter to {folder}: it holds a whole model.",
    )
    with _staged(folder) as staging:
        save_adapter(model, staging)
        tokenizer.save_pretrained(staging)


@contextmanager
def _staged(folder: Path) -> Iterator[str]:
    """A place to write files that then move to `folder`. A failed write leaves `folder` as it was."""
    require(folder.is_dir() or not folder.exists(), f"Cannot export to {folder}: it is a file, not a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder, prefix=".export-") as staging:
        yield staging
        written = {path.name for path in Path(staging).iterdir()}
        for path in sorted(Path(staging).rglob("*")):
            target = folder / path.relative_to(staging)
            if path.is_dir():
                target.mkdir(exist_ok=True)
            else:
                path.replace(target)
    # Left by an earlier export, these would be loaded in place of what was just written.
    replaced = {"model.safetensors", "model.safetensors.index.json"} if "config.json" in written else set()
    for name in (replaced | {"chat_template.jinja"}) - written:
        (folder / name).unlink(missing_ok=True)
