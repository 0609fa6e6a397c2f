"""Where rows come from."""

import json
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from litpost.data.examples import Row
from litpost.errors import RowError, require

Rows = str | PathLike | Iterable[Mapping[str, Any]]


class Source:
    """Numbered records that can be read again and again. A record is parsed apart, so it can be skipped."""

    def __init__(self, rows: Rows, split: str) -> None:
        self._path = Path(rows).expanduser() if isinstance(rows, str | PathLike) else None
        self._rows: Iterable[Any] = ()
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
            self._rows = list(rows) if isinstance(rows, Iterator) else rows  # type: ignore[assignment]
            self.name, self.record_name = f"{split} data", "row"

    def records(self) -> Iterator[tuple[int, Any]]:
        if self._path is None:
            yield from enumerate(self._rows, 1)
            return
        with self._path.open(encoding="utf-8-sig", errors="surrogateescape") as lines:
            yield from ((number, line) for number, line in enumerate(lines, 1) if line.strip())

    def parse(self, record: Any) -> Row:
        if self._path is not None:
            record = _parse_line(record)
        if not isinstance(record, Mapping):
            raise RowError(f"a row must be an object with named columns, not {type(record).__name__}")
        return record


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
    kept = {name: value for name, value in row.items() if name not in columns.values()}
    return kept | {ours: row[theirs] for ours, theirs in columns.items()}
