"""Where rows come from: files, folders, data sets, and mixtures of them."""

import glob
import json
import math
import re
from array import array
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from numbers import Number, Real
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from litpost.data.layouts import column_in
from litpost.data.readers import Record, file_records, kind_of, object_records, parsed, require_shallow
from litpost.data.rows import Row
from litpost.errors import RowError, UsageError, require, require_local
from litpost.seeding import run_seed

# In this order, or the command line would take any value for a path.
Rows = str | Mapping[str, Any] | Iterable[Mapping[str, Any] | str] | PathLike

_OPTIONS = {"path", "subset", "split", "revision", "weight", "columns"}
_HUB_NAME = re.compile(r"[\w.-]+/[\w-][\w.-]*")
_SPLITS = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev|eval)(?![a-z])")


class Part:
    """One source of a mixture, or the only one. Its records can be read again and again."""

    def __init__(
        self,
        role: str,
        path: Any,
        subset: str | None = None,
        split: str | None = None,
        revision: str | None = None,
        weight: float | None = None,
        columns: Mapping[str, str] | None = None,
    ) -> None:
        require(
            weight is None or (isinstance(weight, Real) and 0 < weight < math.inf),
            f"A source's weight must be above 0; got {weight!r}.",
        )
        self.role, self.weight, self.columns = role, weight, columns
        self._selection = {"name": subset, "split": split, "revision": revision}
        self.files: list[Path] = []
        self._given: Any = path
        if isinstance(path, str | PathLike):
            self.name = ":".join(filter(None, (str(path), subset, split)))
            self._find_files(Path(path).expanduser())
            return
        require(
            isinstance(path, Iterable) and not isinstance(path, Mapping),
            f"{role} must be a file, a list of rows or one split of a data set, not {type(path).__name__}.",
        )
        require(not hasattr(path, "iloc"), f"{role} is a data frame. Give its to_dict('records').")
        self.name, self._given = f"{role} data", list(path) if isinstance(path, Iterator) else path

    def _find_files(self, path: Path) -> None:
        """None for what `datasets` reads."""
        require_local(self._given)
        is_selected = any(self._selection.values())
        if path.is_file():
            self.files = [path]
        elif path.is_dir():
            if is_selected or _is_saved_data_set(path):
                return
            found = (
                each.relative_to(path) for each in sorted(path.rglob("*")) if each.is_file() and kind_of(each)
            )
            names = [each for each in found if not any(part.startswith(".") for part in each.parts)]
            require(
                names, f"The {self.role} data, {self._given}, is a folder with no JSON, CSV or Parquet file."
            )
            splits = {each for name in names for each in _SPLITS.findall(str(name).lower())}
            require(
                len(splits) < 2,
                f"{self._given} holds {' and '.join(sorted(splits))} files. Name one, or give its split.",
            )
            self.files = [path / name for name in names]
        elif glob.has_magic(str(path)):
            self.files = sorted(filter(Path.is_file, map(Path, glob.glob(str(path), recursive=True))))  # noqa: PTH207
            require(self.files, f"No file matches the {self.role} pattern {self._given}.")
        else:
            is_hub_name = (
                _HUB_NAME.fullmatch(str(self._given)) and not kind_of(path) and not path.parent.exists()
            )
            require(
                is_hub_name or (is_selected and not kind_of(path)),
                f"The {self.role} file {self._given} does not exist.",
            )
            return
        require(not is_selected, f"subset, split and revision cannot apply to the file {self._given}.")

    @cached_property
    def _rows(self) -> Any:
        if not isinstance(self._given, str | PathLike):
            return self._given.with_format(None) if hasattr(self._given, "with_format") else self._given
        import datasets

        local, split = Path(self._given).expanduser(), self._selection["split"] or self.role
        try:
            if not _is_saved_data_set(local):
                name = str(local if local.exists() else self._given)
                return datasets.load_dataset(name, **self._selection | {"split": split})
            saved = datasets.load_from_disk(local)
        except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
            reason = " ".join(str(error).split())
            raise UsageError(
                f"Cannot load the {self.role} data {self.name} from a folder or the Hub: {reason}"
            ) from error
        if isinstance(saved, Mapping):
            require(split in saved, f"{self._given} has no split {split!r}. It has {', '.join(saved)}.")
        return (saved[split] if isinstance(saved, Mapping) else saved).with_format(None)

    def records(self) -> Iterator[Record]:
        for path in self.files:
            yield from file_records(path)
        if not self.files:
            yield from object_records(self._rows, self.name, hasattr(self._rows, "with_format"))

    @property
    def size(self) -> int:
        """In bytes, and 0 for rows that are Python's own objects."""
        if self.files:
            return sum(path.stat().st_size for path in self.files)
        return self._rows.data.nbytes if hasattr(self._rows, "_fingerprint") else 0

    def fingerprint(self) -> list[str]:
        """Of its content, if it has a size."""
        found = [self.name, *map(str, self.files)] if self.files else [self.name, self._rows._fingerprint]
        for path in self.files:
            digest = xxhash.xxh3_128()
            with path.open("rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
            found.append(digest.hexdigest())
        return found


def _is_saved_data_set(folder: Path) -> bool:
    return (folder / "dataset_dict.json").exists() or (folder / "state.json").exists()


@dataclass(frozen=True)
class HoldOut:
    """One side of a split. Rows that are equal, or have the same `key`, are always on the same side."""

    fraction: float
    key: str | None
    is_held_out: bool

    def rank(self, row: Row) -> int:
        value = content_of(row if self.key is None else {"": str(column_in(row, self.key, "split_by"))})
        return xxhash.xxh3_64_intdigest(value, run_seed())

    def highest_rank(self, part: Part) -> int:
        """Of the rows that are held out."""
        ranks = array("Q")
        for _, record in part.records():
            with suppress(RowError):
                ranks.append(self.rank(row_of(record)))
        return int(np.sort(ranks)[max(round(self.fraction * len(ranks)), 1) - 1]) if ranks else 0


class Source:
    """The parts of one split. Several are joined, or mixed by their weights."""

    def __init__(self, rows: Rows, role: str) -> None:
        is_mixture = isinstance(rows, list | tuple) and rows and all(map(_names_a_source, rows))
        entries: Any = rows if is_mixture else [rows]
        self.parts = [Part(role, **each) if _has_options(each) else Part(role, each) for each in entries]
        self.hold_out: HoldOut | None = None
        self.name = ", ".join(each.name for each in self.parts)
        weighted = {each.weight is not None for each in self.parts}
        require(len(weighted) == 1, f"Give every source of {role} a weight, or none.")
        require(
            role != "validation" or weighted == {False},
            "Weights cannot apply to validation, in which each row counts once.",
        )


def _names_a_source(given: Any) -> bool:
    return isinstance(given, str | PathLike) or _has_options(given)


def _has_options(given: Any) -> bool:
    return isinstance(given, Mapping) and "path" in given and _OPTIONS.issuperset(given)


def row_of(record: str | Mapping[str, Any] | RowError) -> Row:
    if isinstance(record, RowError):
        raise record
    row = {
        name: _plain(value) for name, value in (parsed(record) if isinstance(record, str) else record).items()
    }
    require_shallow(row)
    return row


def content_of(row: Row) -> bytes:
    """What a resume compares. Not the tokens: some chat templates write today's date."""
    columns = sorted(row.items(), key=lambda column: str(column[0]))
    return _ENCODER.encode(columns).encode()


def _stand_in(value: Any) -> Any:
    """For what JSON cannot hold. Any other object's text may have its address, or a set's order."""
    if isinstance(value, bytes | PathLike | Number | date):
        return str(value)
    return value.tolist() if hasattr(value, "tolist") else getattr(value, "__name__", type(value).__name__)


_ENCODER = json.JSONEncoder(skipkeys=True, default=_stand_in)


def _plain(value: Any) -> Any:
    """pandas gives NumPy values, and NaN for a missing one."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    return None if isinstance(value, float) and math.isnan(value) else value
