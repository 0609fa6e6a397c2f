"""Writes a model that plain Transformers loads."""

import copy
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from litpost.errors import require


def export_model(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    stop_ids: Iterable[int],
    folder: str | PathLike,
) -> None:
    """Weights, config, tokenizer, chat template and stop ids. A failed write leaves `folder` as it was."""
    folder = Path(folder).expanduser()
    require(folder.is_dir() or not folder.exists(), f"Cannot export to {folder}: it is a file, not a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    generation_config = copy.deepcopy(model.generation_config)
    generation_config.eos_token_id = list(stop_ids) or None
    # Transformers refuses to save settings that it finds inconsistent, and published models have them.
    stand_in = copy.copy(model)
    stand_in.generation_config = GenerationConfig()
    with TemporaryDirectory(dir=folder, prefix=".export-") as staging:
        stand_in.save_pretrained(staging)
        generation_config.to_json_file(Path(staging, "generation_config.json"))
        tokenizer.save_pretrained(staging)
        written = {path.name for path in Path(staging).iterdir()}
        for path in sorted(Path(staging).rglob("*")):
            target = folder / path.relative_to(staging)
            if path.is_dir():
                target.mkdir(exist_ok=True)
            else:
                path.replace(target)
    # Left by an earlier export, these would be loaded in place of what was just written.
    for name in {"model.safetensors", "model.safetensors.index.json", "chat_template.jinja"} - written:
        (folder / name).unlink(missing_ok=True)
