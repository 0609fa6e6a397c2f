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
from difflib import get_close_matches
from functools import cached_property
from numbers import Number, Real
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from litpost.data.layouts import column_in
from litpost.data.readers import Record, file_records, kind_of, object_records, parsed, without_filled_nulls
from litpost.data.rows import Row
from litpost.errors import RowError, UsageError, require, require_local
from litpost.seeding import run_seed

# In this order, or the command line would take any value for a path.
Rows = str | Mapping[str, Any] | Iterable[Mapping[str, Any] | str] | PathLike

_OPTIONS = {"path", "subset", "split", "revision", "weight", "columns"}
_HUB_NAME = re.compile(r"[\w.-]+/[\w-][\w.-]*")
_SPLITS = re.compile(r"(?<![a-z])(train|test|val|dev|eval)(?:ing|id|idation|uation)?(?![a-z])")


def _split_in(name: object) -> str | None:
    found = _SPLITS.findall(str(name).lower())
    return found[-1] if found else None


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
        check_columns(columns)
        subset, split, revision = (None if each is None else str(each) for each in (subset, split, revision))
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
        is_transformed = hasattr(path, "with_format") and getattr(path, "format", {}).get("type") == "custom"
        require(not is_transformed, f"{role} has a transform, which would not be applied. Use its map.")
        self.name, self._given = f"{role} data", list(path) if isinstance(path, Iterator) else path

    def _find_files(self, path: Path) -> None:
        """None for what `datasets` reads."""
        require_local(self._given)
        is_selected = any(self._selection.values())
        if path.is_file():
            self.files = [path]
        elif path.is_dir():
            is_repository = (
                (path / "README.md").exists() or self._selection["name"] or self._selection["revision"]
            )
            if (is_selected and is_repository) or _is_saved_data_set(path):
                return
            self.files = [path / name for name in self._names_in(path)]
            return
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

    def _names_in(self, folder: Path) -> list[Path]:
        found = (
            each.relative_to(folder) for each in sorted(folder.rglob("*")) if each.is_file() and kind_of(each)
        )
        names = [each for each in found if not any(part.startswith(".") for part in each.parts)]
        require(names, f"The {self.role} data, {self._given}, is a folder with no JSON, CSV or Parquet file.")
        if split := self._selection["split"]:
            names = [
                each
                for each in names
                if split in (each.name.partition(".")[0], *each.parts)
                or (_SPLITS.fullmatch(split) and _split_in(each) == _split_in(split))
            ]
            require(names, f"No file in {self._given} is named after the split {split!r}.")
            return names
        splits = {_split_in(each) for each in names}
        is_clear = (
            splits <= {None, "train"} if self.role == "train" else len(splits) == 1 and splits != {"train"}
        )
        listed = " and ".join(sorted(each or "other" for each in splits))
        require(
            is_clear, f"{self._given} holds {listed} files. For {self.role}, name a file or give a split."
        )
        return names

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
        unused = [
            name
            for name, each in self._selection.items()
            if each and not (name == "split" and isinstance(saved, Mapping))
        ]
        require(
            not unused, f"{self._given} was saved whole, so no subset, revision or other split can be chosen."
        )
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
    is_exact: bool

    def rank(self, row: Row) -> int:
        key = self.key and column_in(row, self.key, "split_by")
        value = content_of(row if key is None else {"": str(key)})
        return xxhash.xxh3_64_intdigest(value, run_seed())

    def highest_rank(self, part: Part) -> int:
        """Of the rows that are held out. Several parts need the same one, or a key could be on both sides."""
        if not self.is_exact:
            return int(self.fraction * 2**64)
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
    """A row may have a `path` too, but it has other columns that are not nearly our options' names."""
    if not isinstance(given, Mapping) or "path" not in given:
        return False
    others = {name: get_close_matches(str(name), _OPTIONS, 1, 0.8) for name in given if name not in _OPTIONS}
    if others and all(others.values()):
        name, [close] = others.popitem()
        raise UsageError(f"A source has no option {name!r}. Did you mean {close!r}?")
    return not others


def check_columns(columns: Any) -> None:
    is_names = isinstance(columns or {}, Mapping) and all(
        isinstance(each, str) for each in (columns or {}).values()
    )
    require(is_names, f"columns must map our names to yours, as in {{prompt: question}}; got {columns!r}.")


def row_of(record: str | Mapping[str, Any] | RowError) -> Row:
    if isinstance(record, RowError):
        raise record
    cells = parsed(record) if isinstance(record, str) else record
    return {name: _plain(value) for name, value in cells.items()}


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
        value = (
            without_filled_nulls(json.loads(_ENCODER.encode(value)))
            if value.dtype == object
            else value.tolist()
        )
    return None if isinstance(value, float) and math.isnan(value) else value
