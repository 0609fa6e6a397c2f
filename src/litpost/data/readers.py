"""The records of one file. Each comes with its place, and one that cannot be read is a `RowError`."""

import ast
import csv
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain
from lzma import LZMAError
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

from zstandard import ZstdError

from litpost.errors import RowError, UsageError, require

LONGEST_ROW = 32 << 20
DEEPEST_ROW = 100
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_KINDS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
}


class Place(NamedTuple):
    source: str
    unit: str
    number: int

    def __str__(self) -> str:
        return f"{self.source}, {self.unit} {self.number}"


# A line of JSON stays text until `parsed`, which workers can do side by side.
Record = tuple[Place, str | Mapping[str, Any] | RowError]


def kind_of(path: Path) -> str | None:
    name = path.name.lower()
    return _KINDS.get(
        Path(name.removesuffix(Path(name).suffix) if name.endswith(_COMPRESSED) else name).suffix
    )


def column_name(written: str) -> str:
    return "_".join(written.lower().split())


def file_records(path: Path) -> Iterator[Record]:
    """A file with any other ending is read as JSON."""
    import fsspec

    try:
        if (kind := kind_of(path)) == "parquet":
            yield from _parquet(path)
            return
        with path.open("rb") as raw:
            unpack = fsspec.compression.compr[fsspec.utils.infer_compression(path.name)]
            text = io.TextIOWrapper(unpack(raw, mode="rb"), "utf-8-sig", "surrogateescape")
            yield from _table(text, str(path), kind) if kind in ("csv", "tsv") else _json(text, str(path))
    except (OSError, EOFError, LZMAError, zlib.error, BadZipFile, ZstdError) as error:
        raise UsageError(f"Cannot read {path}: {error}") from error


def object_records(rows: Iterable[Any], name: str, is_arrow: bool = False) -> Iterator[Record]:
    for number, row in enumerate(rows, 1):
        try:
            yield (
                Place(name, "row", number),
                without_filled_nulls(_checked(row)) if is_arrow else _checked(row),
            )
        except RowError as error:
            yield Place(name, "row", number), error


def parsed(line: str) -> Mapping[str, Any]:
    try:
        line.encode()
        row = json.loads(line)
    except UnicodeEncodeError:
        raise RowError("it is not UTF-8 text. Save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise RowError(
            f"it is not valid JSON ({error.msg}: column {error.pos + 1}). A line must hold one whole row"
        ) from None
    except (RecursionError, ValueError) as error:
        raise RowError(f"it cannot be read as JSON ({error})") from None
    return _checked(row)


def _checked(row: Any) -> Mapping[str, Any]:
    if not isinstance(row, Mapping):
        raise RowError(f"a row must be an object with named columns, not {type(row).__name__}")
    level: list[Any] = [row]
    for _ in range(DEEPEST_ROW):
        inner = (each.values() if isinstance(each, Mapping) else each for each in level)
        if not (level := [each for each in chain.from_iterable(inner) if isinstance(each, dict | list)]):
            return row
    raise RowError(f"it is nested more than {DEEPEST_ROW} deep")


def _lines(text: io.TextIOWrapper, name: str, number: int = 1) -> Iterator[str]:
    for count, line in enumerate(iter(partial(text.readline, LONGEST_ROW), ""), number):
        require(len(line) < LONGEST_ROW, f"{name}, line {count}: it has over {LONGEST_ROW:,} characters.")
        yield line


def _json(text: io.TextIOWrapper, name: str) -> Iterator[Record]:
    number, first = 1, text.readline(LONGEST_ROW)
    while first.isspace():
        number, first = number + 1, text.readline(LONGEST_ROW)
    require(first.strip() != "{", f"{name} is indented JSON. Save it as JSON Lines, or as one array of rows.")
    if re.match(r"\s*\[\s*(\{|$)", first):
        try:
            (whole := first + text.read()).encode()
            rows = json.loads(whole)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{name} starts as a JSON array, but is not one in UTF-8: {error}") from None
        yield from object_records(rows, name)
        return
    require(len(first) < LONGEST_ROW, f"{name}, line {number}: it has over {LONGEST_ROW:,} characters.")
    for count, line in enumerate(chain([first], _lines(text, name, number + 1)), number):
        if line.strip():
            yield Place(name, "line", count), line


def _table(text: io.TextIOWrapper, name: str, kind: str) -> Iterator[Record]:
    """Every cell is text, and an empty one is null."""
    lines = _lines(text, name)
    skipped, first = next(
        ((count, each) for count, each in enumerate(lines) if each.strip(",;\t \n")), (0, "")
    )
    require("\0" not in first, f"{name} is not UTF-8 text. Save it as UTF-8.")
    csv.field_size_limit(max(LONGEST_ROW, csv.field_size_limit()))
    delimiter = "\t" if kind == "tsv" else max(",;\t", key=first.count)
    reader, start = csv.reader(chain([first], lines), delimiter=delimiter, strict=True), skipped + 1
    try:
        header = [column_name(each) for each in next(reader)]
        named = [each for each in header if each]
        require(len(set(named)) == len(named), f"{name}, line {start}: its header names a column twice.")
        start += 1
        for cells in reader:
            is_run_on = kind == "tsv" and any("\t" in each and "\n" in each for each in cells)
            require(
                not is_run_on,
                f"{name}, line {start}: a quote runs on over other rows. Quote cells as CSV does.",
            )
            if any(map(str.strip, cells)):
                yield Place(name, "line", start), _table_row(header, cells)
            start = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{name}, line {start}: its quotes are not those of a CSV file ({error}).") from None


def _table_row(header: list[str], cells: list[str]) -> Mapping[str, Any] | RowError:
    # pandas writes its index first, with no name.
    if any(cell and (index >= len(header) or not header[index]) for index, cell in enumerate(cells) if index):
        return RowError(f"it has a cell under no column of the header {header}")
    try:
        "".join(cells).encode()
    except UnicodeEncodeError:
        return RowError("it is not UTF-8 text. Save the file as UTF-8")
    return dict.fromkeys(filter(None, header)) | {
        name: _cell(cell) for name, cell in zip(header, cells, strict=False) if name
    }


def _cell(text: str) -> Any:
    """Its text, unless that is a list of messages: in JSON, or as pandas writes one."""
    if text.startswith("[{"):
        with suppress(ValueError, RecursionError, SyntaxError, TypeError, MemoryError):
            messages = ast.literal_eval(text) if text.startswith("[{'") else json.loads(text)
            if all(isinstance(each, dict) and {"role", "from"} & set(each) for each in messages):
                return messages
    return text or None


def _parquet(path: Path) -> Iterator[Record]:
    from pyarrow import ArrowException, parquet

    try:
        with parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
            yield from object_records(rows, str(path), is_arrow=True)
    except ArrowException as error:
        raise UsageError(f"Cannot read {path}: {error}") from error


def without_filled_nulls(value: Any, in_tools: bool = False) -> Any:
    """Arrow gives every tool and tool call the keys of all the others, as nulls."""
    if isinstance(value, list):
        return [without_filled_nulls(each, in_tools) for each in value]
    if not isinstance(value, dict):
        return value
    return {
        key: without_filled_nulls(
            each, in_tools or key in ("tools", "tool_calls", "functions", "function_call")
        )
        for key, each in value.items()
        if each is not None or not in_tools
    }
