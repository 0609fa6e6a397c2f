"""A reference model's log-probabilities, computed once and kept on disk."""

import hashlib
import json
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel

from litpost.data import Pack, Pair, Planner
from litpost.data.planning import measured
from litpost.errors import require
from litpost.models.digests import weights_digest
from litpost.models.lora import adapted_layers

Table = dict[bytes, np.ndarray]


class ReferenceCache:
    """Files are named by the model and its arithmetic, and entries by their tokens, so none goes stale."""

    def __init__(self, folder: str | PathLike) -> None:
        require(
            str(folder).lower() not in ("true", "false"),
            f"reference_cache is the name of a folder, not {folder}. Leave it out to cache nothing.",
        )
        self.folder = Path(folder).expanduser()
        require(not self.folder.is_file(), f"reference_cache must be a folder, but {folder} is a file.")
        self.is_filled = False
        self._table: Table = {}

    def start(
        self, model: PreTrainedModel, dtype: torch.dtype, device: torch.device, is_compiled: bool
    ) -> None:
        """Forgets the last run's entries, and names the file for this one."""
        self.is_filled, self._table = False, {}
        self._name = _fingerprint(model, f"{dtype}, compiled" if is_compiled else str(dtype), device)

    def lookup(self, pack: Pack[Pair]) -> Tensor:
        return pack.tensor(np.stack([self._table[_key(pair)] for pair in pack.items]))

    def fill(
        self,
        batches: Sequence[Sequence[Pair]],
        planner: Planner,
        measure: Callable[[Pack[Pair]], Tensor],
    ) -> None:
        """Measures the batches that lack an entry, in the packs that training uses. All ranks call it."""
        path = None
        if planner.ranks.index == 0:  # Other machines may not see the same folder.
            self.folder.mkdir(parents=True, exist_ok=True)
            path = self.folder / f"{self._name}.safetensors"
        table = planner.ranks.gather(_read(path) if path else {})[0]
        missing = [batch for batch in batches if any(_key(pair) not in table for pair in batch)]
        if missing:
            rank_zero_info(f"Running the reference on {sum(map(len, missing))} pairs, for {self.folder}")
        for batch in missing:
            found: Table = {}
            for pack, values in measured(planner.packs(batch), measure):
                found |= zip(map(_key, pack.items), values.cpu().numpy(), strict=True)
            for share in planner.ranks.gather(found):
                table.update({key: values for key, values in share.items() if key not in table})
        if path and missing:
            _write(path, table)
        self._table, self.is_filled = table, True


def _key(pair: Pair) -> bytes:
    digest = hashlib.sha256(
        repr([len(pair.chosen.sequences), *(len(each.ids) for each in pair.sequences)]).encode()
    )
    for sequence in pair.sequences:
        digest.update(sequence.ids.tobytes() + sequence.trained.tobytes())
    return digest.digest()


def _fingerprint(model: PreTrainedModel, arithmetic: str, device: torch.device) -> str:
    config = model.config.to_dict()
    settings = {
        name: config[name] for name in config if name not in ("_name_or_path", "transformers_version")
    }
    scales = [layer.scaling for layer in adapted_layers(model).values()]
    described = [settings, scales, arithmetic, device.type, weights_digest(model.state_dict().items())]
    return hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode()).hexdigest()[:32]


def _read(path: Path) -> Table:
    if not path.exists():
        return {}
    try:
        stored: dict[str, Any] = load_file(path)
    except SafetensorError:
        rank_zero_warn(f"{path} is damaged, so the reference's log-probabilities are computed again.")
        return {}
    return {key.tobytes(): values for key, values in zip(stored["keys"], stored["log_probs"], strict=True)}


def _write(path: Path, table: Table) -> None:
    keys = np.frombuffer(b"".join(table), dtype=np.uint8).reshape(len(table), -1)
    with TemporaryDirectory(dir=path.parent) as staging:
        save_file({"keys": keys, "log_probs": np.stack(list(table.values()))}, Path(staging, path.name))
        Path(staging, path.name).replace(path)
