"""Small rewards on the way to an answer."""

import math
from collections.abc import Sequence

import numpy as np

from litpost.environments.sql.answers import cell_text, normalised
from litpost.environments.sql.database import Cell

STEP_COST, REPEAT_COST, EXECUTION, NEW_INFORMATION, PROGRESS = 0.005, 0.01, 0.02, 0.01, 0.15
MOST_FOR_INFORMATION = 0.10
LOWEST, HIGHEST = -0.2, 0.5

Rows = Sequence[Sequence[Cell]]


class Shaping:
    """One episode's account. Each action is paid the change in the running total, which is clamped."""

    def __init__(self, gold: Rows) -> None:
        self.gold = gold
        self.operational = self.progress = 0.0
        self._information = 0.0
        self._seen: set[str] = set()

    @property
    def total(self) -> float:
        return min(max(self.operational + PROGRESS * self.progress, LOWEST), HIGHEST)

    def pay(self, action: str, worked: bool, rows: Rows | None) -> float:
        """`rows` is the result of a QUERY."""
        before, action = self.total, " ".join(action.split())
        self.operational -= STEP_COST
        if worked and action in self._seen:
            self.operational -= REPEAT_COST
        elif worked:
            self._seen.add(action)
            self.operational += EXECUTION
            if rows is not None:
                bonus = min(NEW_INFORMATION, MOST_FOR_INFORMATION - self._information)
                self._information += bonus
                self.operational += bonus
                self.progress = max(self.progress, math.floor(4 * closeness(rows, self.gold) + 0.5) / 4)
        return self.total - before


def closeness(rows: Rows, gold: Rows) -> float:
    """From 0 to 1: a quarter for the row count, a half for shared values, a quarter for near numbers."""
    count = 1 - abs(len(rows) - len(gold)) / max(len(rows), len(gold), 1)
    found, wanted = ({normalised(cell_text(cell)) for row in each for cell in row} for each in (rows, gold))
    overlap = len(found & wanted) / len(found | wanted) if found | wanted else 1.0
    numbers, targets = _numbers(rows), _numbers(gold)
    nearness = float(not len(targets))
    if len(targets) and len(numbers):
        above = np.searchsorted(numbers, targets)
        neighbours = numbers[np.clip([above - 1, above], 0, len(numbers) - 1)]
        nearness = float(np.mean(1 / (1 + np.log1p(np.abs(neighbours - targets).min(0)))))
    return 0.25 * count + 0.5 * overlap + 0.25 * nearness


def _numbers(rows: Rows) -> np.ndarray:
    return np.sort(
        [float(cell) for row in rows for cell in row if isinstance(cell, int | float) and math.isfinite(cell)]
    )
