"""Checkpoints on disk. One appears whole under its name, or not at all.

A checkpoint is one file of `torch.save`. A sharded one is a folder: `checkpoint.pt` has a meta tensor in
place of each sharded one, and `rank_N.pt` lists that rank's rows of them, in order.
"""

import copy
import errno
import io
import os
import pickle
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.distributed.tensor import DTensor

from litpost.checkpoints.pieces import Pieces, joined
from litpost.distributed import Ranks
from litpost.errors import UsageError, is_url, require, require_local

_MAIN = "checkpoint.pt"
_SHARD_COUNT = "shard_count"
_LARGE = ("state_dict", "optimizer_states")
_UNFINISHED = ".unfinished"
_ALONE = Ranks()


class DamagedCheckpoint(UsageError):
    """Its bytes are not those that were written."""


def write_checkpoint(checkpoint: dict[str, Any], path: str | PathLike, ranks: Ranks = _ALONE) -> None:
    """Writes beside `path`, then renames. With `ranks`, all of them call it and each writes its shards."""
    require_local(path)
    check_plain(checkpoint)
    path, shards = Path(path), []
    staging = _hidden(path)

    def set_aside(tensor: DTensor) -> Tensor:
        if tensor.placements[0].is_replicate():
            return tensor.to_local()
        shards.append(tensor.to_local())
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    checkpoint = with_each(checkpoint, DTensor, set_aside)
    with _cleared_on_failure(path, staging):
        if ranks.index == 0:
            _delete(staging)
            (staging if shards else staging.parent).mkdir(parents=True, exist_ok=True)
            if shards:
                _save(checkpoint | {_SHARD_COUNT: ranks.count}, staging / _MAIN)
            else:
                _save(checkpoint, staging)
        if shards:
            ranks.gather(None)
            _save(shards, staging / f"rank_{ranks.index}.pt")
            ranks.gather(None)
        if ranks.index == 0:
            if path.is_dir() or staging.is_dir():  # Only a file can replace a file.
                remove_checkpoint(path)
            staging.replace(path)
            _sync_folder(path.parent)


def read_checkpoint(path: str | PathLike) -> dict[str, Any]:
    """With `weights_only`. Weights and optimizer state stay mapped to the disk, sharded ones as `Pieces`."""
    path = Path(path).expanduser()
    require(path.exists(), f"The checkpoint {path} does not exist.")
    checkpoint = _load(path / _MAIN if path.is_dir() else path)
    require(isinstance(checkpoint, dict), f"{path} is not a checkpoint of litpost.")
    if count := checkpoint.pop(_SHARD_COUNT, 0):
        shards = zip(*(_load(path / f"rank_{rank}.pt") for rank in range(count)), strict=True)
        checkpoint = with_each(
            checkpoint, Tensor, lambda tensor: Pieces(list(next(shards))) if tensor.is_meta else tensor
        )
    return {name: part if name in _LARGE else copy.deepcopy(part) for name, part in checkpoint.items()}


def damage_in(path: Path, ranks: Ranks = _ALONE) -> str | None:
    """What is wrong with a checkpoint, by the checksum of every tensor. `ranks` share the reading."""
    files = sorted(path.glob("*.pt")) if path.is_dir() else [path]
    problem = None
    try:
        if ranks.index == 0:
            read_checkpoint(path)
        for file in ranks.share(files):
            _verify(file)
    except DamagedCheckpoint as error:
        problem = str(error)
    return next(filter(None, ranks.gather(problem)), None)


def is_checkpoint(path: Path) -> bool:
    return path.is_file() or (path / _MAIN).exists()


def remove_checkpoint(path: str | PathLike) -> None:
    path = Path(path)
    if path.is_dir():
        require(is_checkpoint(path), f"{path} is a folder, and not a checkpoint that may be replaced.")
        path = path.rename(_hidden(path.with_suffix(".old")))  # A half-deleted folder must not keep the name.
    _delete(path)


def remove_unfinished(folder: Path) -> None:
    """What a process left when it was killed in the middle of a write."""
    for path in list(folder.rglob(f".*{_UNFINISHED}")):
        _delete(path)


def with_each(checkpoint: Any, kind: type, change: Callable[[Any], Any], **options: Any) -> Any:
    """Stops at bytes, or the tokenizer's files would be walked a byte at a time."""
    return apply_to_collection(
        checkpoint, (kind, bytes), lambda each: change(each) if isinstance(each, kind) else each, **options
    )


def check_plain(state: Any) -> None:
    """Anything can be saved, but only tensors and Python's plain types load with `weights_only`."""
    refusal = "A checkpoint holds only tensors and plain types, but a callback, optimizer or hyperparameter"
    try:
        torch.save(with_each(state, Tensor, lambda _: None, allow_frozen=True), buffer := io.BytesIO())
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UsageError(f"{refusal} cannot be saved: {error}") from error
    buffer.seek(0)
    others = torch.serialization.get_unsafe_globals_in_checkpoint(buffer)
    require(not others, f"{refusal} has {', '.join(sorted(others))}.")


class AtomicCheckpointIO(TorchCheckpointIO):
    """For strategies that hold whole weights. It reads sharded checkpoints too. URLs are Lightning's."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        (super().save_checkpoint if is_url(path) else write_checkpoint)(checkpoint, path)

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: Any = None
    ) -> dict[str, Any]:
        if is_url(path):
            return super().load_checkpoint(path, weights_only=True)
        return with_each(read_checkpoint(path), Pieces, joined)

    def remove_checkpoint(self, path: Any) -> None:
        (super().remove_checkpoint if is_url(path) else remove_checkpoint)(path)


def _hidden(path: Path) -> Path:
    return path.with_name(f".{path.name}{_UNFINISHED}")


def _save(state: Any, path: Path) -> None:
    with path.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    """The new name must survive a power cut before an older checkpoint is deleted."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _load(file: Path) -> Any:
    try:
        return torch.load(file, "cpu", weights_only=True, mmap=True)
    except Exception as error:  # Damage can come out as any error, and so can a failing filesystem.
        _verify(file)
        reason = "it holds more than plain tensors" if isinstance(error, pickle.UnpicklingError) else error
        raise UsageError(f"Cannot read {file}: {reason}.") from error


def _verify(file: Path) -> None:
    try:
        with zipfile.ZipFile(file) as archive:
            is_whole = archive.testzip() is None
    except (OSError, zipfile.BadZipFile, EOFError, ValueError, RuntimeError, zlib.error) as error:
        if isinstance(error, OSError) and error.errno not in (errno.ENOENT, errno.EINVAL):
            raise UsageError(f"Cannot read {file}: {error.strerror}.") from error
        is_whole = False
    if not is_whole:
        raise DamagedCheckpoint(
            f"{file} is {'cut short, damaged, or not a checkpoint' if file.exists() else 'missing'}."
        )


@contextmanager
def _cleared_on_failure(path: Path, staging: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch reports its own symptom.
        if not isinstance(cause, OSError):
            raise
        _delete(staging)
        raise UsageError(
            f"Cannot write the checkpoint {path}: {cause.strerror}. Earlier checkpoints are intact."
        ) from error
