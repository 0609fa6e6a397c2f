"""Whether an answer is the gold one."""

import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any, Self

from litpost.environments.sql.database import Cell

_FLOAT_TOLERANCE, _ZERO_TOLERANCE = 0.01, 1e-9
_GROUPED = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d*)?")


@dataclass(frozen=True)
class Gold:
    """Each cell's type says how it is compared: integers exactly, floats within 1%, and text in any case."""

    rows: Sequence[Sequence[Cell]]

    @classmethod
    def typed(cls, rows: Sequence[Sequence[Cell]], answer_type: str | None) -> Self:
        """A data set's own `answer_type` overrides the type of a single value."""
        if not cls(rows).is_single or answer_type in (None, "list"):
            # A year may be stored as a float, and 1% of it is twenty years.
            return cls(
                [
                    [int(each) if isinstance(each, float) and each % 1 == 0 else each for each in row]
                    for row in rows
                ]
            )
        number = _number(cell_text(rows[0][0]))
        if number is None or answer_type not in ("integer", "float"):
            return cls([[cell_text(rows[0][0])]])
        return cls([[int(number) if answer_type == "integer" and number % 1 == 0 else float(number)]])

    @property
    def is_single(self) -> bool:
        return len(self.rows) == 1 and len(self.rows[0]) == 1

    def text(self) -> str:
        """A right answer, as plainly as it can be written."""
        cells = [cell_text(cell) for row in self.rows for cell in row]
        is_plain = all(cell.strip() and not re.search(r"[,|\n\[\"']", cell) for cell in cells)
        if len(self.rows[0]) == 1 and is_plain:
            return ", ".join(cells)
        return json.dumps(
            self.rows if len(self.rows[0]) > 1 else [row[0] for row in self.rows], ensure_ascii=False
        )

    def accepts(self, answer: str) -> bool:
        """Rows may come in any order, but each as often as it is there. A comma may be part of a cell."""
        return self._accepts(answer, "[,|\n]") or self._accepts(answer, "[|\n]")

    def _accepts(self, answer: str, separator: str) -> bool:
        if not answer.strip():
            return False
        if self.is_single and _matches(answer, self.rows[0][0]):
            return True
        cells, width = _cells(answer, separator), len(self.rows[0])
        if len(cells) != len(self.rows) * width:
            return False
        given = Counter(
            tuple(map(normalised, cells[start : start + width])) for start in range(0, len(cells), width)
        )
        inexact = []
        for row in self.rows:
            if given[key := tuple(normalised(cell_text(cell)) for cell in row)]:
                given[key] -= 1
            else:
                inexact.append(row)
        # In order, so that of two close numbers neither takes the other's match.
        left = sorted(given.elements(), key=_order)
        for row in sorted(inexact, key=lambda row: _order(list(map(cell_text, row)))):
            match = next((each for each in left if all(map(_matches, each, row))), None)
            if match is None:
                return False
            left.remove(match)
        return True


def cell_text(cell: Any) -> str:
    return "NULL" if cell is None else str(cell)


def normalised(text: str) -> str:
    return " ".join(text.split()).casefold()


def _cells(answer: str, separator: str) -> list[str]:
    """From a JSON array of cells or of rows, or else between separators."""
    try:
        parsed = json.loads(answer)
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, list):
        return [part for part in re.split(separator, answer) if part.strip()]
    return [cell_text(cell) for row in parsed for cell in (row if isinstance(row, list) else [row])]


def _matches(answer: str, gold: Cell) -> bool:
    answer, expected = normalised(answer), normalised(cell_text(gold))
    if answer in (expected, f'"{expected}"', f"'{expected}'"):
        return True
    if not isinstance(gold, int | float) or (number := _number(answer)) is None:
        return False
    if isinstance(gold, int):
        return number == gold
    return math.isfinite(gold) and abs(float(number) - gold) <= (
        _FLOAT_TOLERANCE * abs(gold) or _ZERO_TOLERANCE
    )


def _number(text: str) -> Decimal | None:
    try:
        number = Decimal(text.replace(",", "") if _GROUPED.fullmatch(text) else text)
    except InvalidOperation:
        return None
    return number if number.is_finite() and abs(number.adjusted()) < 400 else None


def _order(row: Sequence[str]) -> list[tuple[float, str]]:
    return [
        (math.inf, normalised(cell)) if (number := _number(cell)) is None else (float(number), "")
        for cell in row
    ]
