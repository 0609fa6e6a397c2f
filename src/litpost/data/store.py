"""Tokenised rows on disk, which every rank maps and none holds."""

import json
import mmap
import os
import pickle
from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from litpost.errors import UsageError

_MARK = b"litpost1"


def default_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "litpost")
    return Path(os.environ.get("LITPOST_CACHE") or base)


class Store(Sequence[Any]):
    """The file holds pickled examples, where each begins, a note in JSON, two sizes and a mark."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._path, self._bytes = path, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if self._bytes[-8:] != _MARK:
            raise ValueError(f"{path} is cut short.")
        count, note = map(int, np.frombuffer(self._bytes[-24:-8], np.int64))
        self.note = json.loads(self._bytes[-24 - note : -24])
        self._starts = np.frombuffer(self._bytes, np.int64, count, len(self._bytes) - 24 - note - 8 * count)

    @classmethod
    def kept(cls, path: Path, examples: Callable[[], Iterable[bytes]], note: Callable[[], Any]) -> "Store":
        """The first process to come writes it, and the others wait. A kill leaves nothing that is read."""
        with suppress(OSError, ValueError):
            return cls(path)
        staged = path.with_suffix(".partial")
        try:
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            with FileLock(path.with_suffix(".lock")):
                with suppress(OSError, ValueError):
                    return cls(path)
                try:
                    _write(staged, examples(), note)
                    staged.replace(path)
                finally:
                    staged.unlink(missing_ok=True)
        except OSError as error:
            raise UsageError(
                f"Cannot keep the tokenised rows in {path.parent}: {error}. Set data.cache_dir."
            ) from error
        return cls(path)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(places := range(len(self))[index], range):
            return [self[each] for each in places]
        return pickle.loads(self._bytes[self._starts[places] : self._starts[places + 1]])

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return type(self), (self._path,)


def _write(path: Path, examples: Iterable[bytes], note: Callable[[], Any]) -> None:
    starts = array("q", [0])
    with path.open("wb") as file:
        for each in examples:
            starts.append(starts[-1] + file.write(each))
        written = json.dumps(note()).encode()
        file.write(starts.tobytes() + written + array("q", [len(starts), len(written)]).tobytes() + _MARK)
        file.flush()
        os.fsync(file.fileno())
