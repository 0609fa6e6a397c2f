"""What an export says about itself: a model card for people, and `training.json` for programs."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import yaml

_CARD, _RECORD = "README.md", "training.json"
_SIGNATURE = "<!-- litpost replaces this file until you edit it: "


@dataclass(frozen=True)
class Provenance:
    """`base` is the starting model's Hub name or folder, and empty if it has neither."""

    algorithm: str
    step: int
    base: str = ""
    settings: dict[str, Any] = field(default_factory=dict)


def write_card(provenance: Provenance, kind: str, staging: Path, folder: Path) -> None:
    """`kind` is the class that loads the export. A README that the user wrote or edited is kept."""
    # A folder's path means nothing on the Hub, and is nobody else's business.
    base = "" if Path(provenance.base).is_absolute() else provenance.base
    record = json.dumps(asdict(provenance) | {"base": base}, indent=2)
    (staging / _RECORD).write_text(record + "\n", encoding="utf-8")
    if (folder / _CARD).exists() and not _is_ours(folder / _CARD):
        return
    library = "peft" if "Peft" in kind else "transformers" if kind.startswith("Auto") else "litpost"
    metadata = {
        "library_name": library,
        "pipeline_tag": "text-classification" if "Classification" in kind else "text-generation",
        "tags": ["litpost", provenance.algorithm.lower()],
    } | ({"base_model": base} if base else {})
    text = (
        f"---\n{yaml.safe_dump(metadata)}---\n\n"
        f"# A model trained with `{provenance.algorithm}`\n\n"
        f"Exported by litpost after step {provenance.step}. To load it:\n\n"
        f"```python\nfrom {library} import {kind}\n\n"
        f"model = {kind}.from_pretrained('FOLDER_OR_REPOSITORY')\n```\n\n"
        f"## Training\n\n```json\n{record}\n```\n\n"
    )
    (staging / _CARD).write_bytes(_signed(text.encode()))


def exported_step(folder: Path) -> int | None:
    path = folder / _RECORD
    return json.loads(path.read_text(encoding="utf-8"))["step"] if path.exists() else None


def _signed(text: bytes) -> bytes:
    return text + f"{_SIGNATURE}{hashlib.sha256(text).hexdigest()[:16]} -->\n".encode()


def _is_ours(path: Path) -> bool:
    content = path.read_bytes()
    return content == _signed(content.rpartition(_SIGNATURE.encode())[0])
