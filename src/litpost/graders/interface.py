"""What a grader is."""

import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch

from litpost.data import Row
from litpost.data.rows import Content
from litpost.errors import RowError, UsageError

Scores = Sequence[float | None]
GraderFunction = Callable[..., Any]


class GraderError(UsageError):
    """A grader gave something other than one score for each completion."""


class Grade(float):
    """A score with its reasoning. NaN where the grader does not apply, or failed.

    Attributes:
        error: Why it failed.
        parts: The grades that it was made of, by name.
        extras: What the grader attached with `log_extra`.
    """

    reasoning: str
    error: str | None
    parts: Mapping[str, "Grade"]
    extras: dict[str, Any]

    def __new__(
        cls,
        value: float | None,
        reasoning: str = "",
        error: str | None = None,
        parts: Mapping[str, "Grade"] | None = None,
    ) -> Self:
        grade = super().__new__(cls, math.nan if value is None or error else value)
        grade.reasoning, grade.error, grade.parts, grade.extras = reasoning, error, parts or {}, {}
        return grade


@dataclass(frozen=True)
class TrainerState:
    """The `trainer_state` keyword."""

    global_step: int = 0
    max_steps: int = -1
    epoch: float = 0.0


class Grader(ABC):
    """A grader with options, which a config can give by its class name."""

    # True if it bounds its own work on each completion, so that a whole batch may take longer than `timeout`.
    keeps_own_deadline: ClassVar[bool] = False

    @abstractmethod
    def __call__(self, completions: Sequence[Content], **columns: Any) -> Scores | Awaitable[Scores]:
        """One score or `Grade` for each completion, or None where this grader does not apply."""

    def check(self, row: Row) -> None:  # noqa: B027
        """Raise `RowError` if the row lacks what grading it needs. Called before training."""

    def place(self, device: torch.device, dtype: torch.dtype) -> None:  # noqa: B027
        """Move any model to `device`, to compute in `dtype`. Called before and after a run."""

    def require_column(self, row: Row, column: str) -> None:
        if column not in row:
            others = ", ".join(map(repr, row)) or "none"
            raise RowError(
                f"{type(self).__name__} needs the column {column!r}; its other columns are {others}"
            )


def reply_text(completion: Content) -> str:
    """The assistant's last turn."""
    if isinstance(completion, str):
        return completion
    return next((each["content"] for each in reversed(completion) if each["role"] == "assistant"), "")
