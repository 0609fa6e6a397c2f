"""Where rows come from."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import date
from numbers import Number
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from litpost.data.rows import Row
from litpost.errors import RowError, UsageError, require

Rows = str | PathLike | Iterable[Mapping[str, Any]]

# A column that the user has named must not lose to one that merely has the name of another layout.
_PAIR = ("chosen", "rejected")
_RIVALS = {
    "text": ("messages", "prompt", "completion", *_PAIR),
    "messages": ("prompt",),
    "prompt": ("messages",),
    **dict.fromkeys(("completion", "label", "score"), _PAIR),
}


class Source:
    """Numbered records that can be read again and again. A record is parsed apart, so it can be skipped."""

    def __init__(self, rows: Rows, split: str) -> None:
        self._path = Path(rows).expanduser() if isinstance(rows, str | PathLike) else None
        self._rows: Iterable[Any] = ()
        self._is_arrow = hasattr(rows, "with_format")
        if self._path is not None:
            require(
                not self._path.is_dir(), f"The {split} data, {rows}, is a folder. Name a JSON Lines file."
            )
            require(self._path.is_file(), f"The {split} file {rows} does not exist.")
            self.name, self.record_name = str(rows), "line"
        else:
            require(
                isinstance(rows, Iterable) and not isinstance(rows, Mapping),
                f"{split} must be a file, a list of rows or one split of a data set, "
                f"not {type(rows).__name__}.",
            )
            if self._is_arrow:
                rows = rows.with_format(None)  # type: ignore[union-attr]
            self._rows = list(rows) if isinstance(rows, Iterator) else rows  # type: ignore[assignment]
            self.name, self.record_name = f"{split} data", "row"

    def records(self) -> Iterator[tuple[int, Any]]:
        if self._path is None:
            yield from enumerate(self._rows, 1)
            return
        with self._path.open(encoding="utf-8-sig", errors="surrogateescape") as lines:
            for number, line in enumerate(lines, 1):
                require(
                    number > 1 or line.strip() != "{",
                    f"{self.name} is indented JSON. Save it as JSON Lines, or as one array of rows.",
                )
                if number == 1 and re.match(r"\s*\[\s*(\{|$)", line):
                    yield from self._array(line + lines.read())
                elif line.strip():
                    yield number, line

    def _array(self, text: str) -> Iterator[tuple[int, Any]]:
        self.record_name = "row"
        try:
            text.encode()
            rows = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise UsageError(
                f"{self.name} starts as a JSON array, but is not one in UTF-8: {error}"
            ) from None
        yield from enumerate(rows, 1)

    def parse(self, record: Any) -> Row:
        if self.record_name == "line":
            record = _parse_line(record)
        if not isinstance(record, Mapping):
            raise RowError(f"a row must be an object with named columns, not {type(record).__name__}")
        row = {name: _plain(value) for name, value in record.items()}
        return _without_filled_nulls(row) if self._is_arrow else row


class RowDigest:
    """Of the rows' content and order. Not of their tokens: some chat templates write today's date."""

    def __init__(self) -> None:
        self._digest = xxhash.xxh3_128()

    def add(self, row: Row) -> None:
        columns = sorted(row.items(), key=lambda column: str(column[0]))
        self._digest.update(json.dumps(columns, skipkeys=True, default=_stand_in).encode())

    def __str__(self) -> str:
        return self._digest.hexdigest()


def _stand_in(value: Any) -> Any:
    """For what JSON cannot hold. Any other object's text may have its address, or a set's order."""
    if isinstance(value, bytes | PathLike | Number | date):
        return str(value)
    return value.tolist() if hasattr(value, "tolist") else getattr(value, "__name__", type(value).__name__)


def _plain(value: Any) -> Any:
    """pandas gives NumPy values, and NaN for a missing one."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    return None if isinstance(value, float) and math.isnan(value) else value


def _without_filled_nulls(value: Any, in_tools: bool = False) -> Any:
    """Arrow gives every tool and tool call the keys of all the others, as nulls."""
    if isinstance(value, list):
        return [_without_filled_nulls(each, in_tools) for each in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _without_filled_nulls(each, in_tools or key in ("tools", "tool_calls"))
        for key, each in value.items()
        if each is not None or not in_tools
    }


def _parse_line(line: str) -> Any:
    try:
        line.encode()
        return json.loads(line)
    except UnicodeEncodeError:
        raise RowError("it is not UTF-8 text. Save the file as uncompressed UTF-8 JSON Lines") from None
    except json.JSONDecodeError as error:
        raise RowError(
            f"it is not valid JSON ({error.msg}: column {error.pos + 1}). A line must hold one whole row"
        ) from None
    except (RecursionError, ValueError) as error:
        raise RowError(f"it cannot be read as JSON ({error})") from None


def renamed(row: Row, columns: Mapping[str, str]) -> Row:
    """`row` under our names for its columns."""
    for ours, theirs in columns.items():
        if theirs not in row:
            raise RowError(
                f"it has no column {theirs!r} (given in `columns` for {ours!r}); "
                f"its columns are {', '.join(map(repr, row))}"
            )
    given = [ours for ours, theirs in columns.items() if row[theirs] is not None]
    dropped = {*columns.values(), *(rival for ours in given for rival in _RIVALS.get(ours, ()))}
    kept = {name: value for name, value in row.items() if name not in dropped}
    return kept | {ours: row[theirs] for ours, theirs in columns.items()}
