"""What a grader is."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from litpost.data import Row
from litpost.data.chat import Message
from litpost.errors import UsageError

Scores = Sequence[float | None]
GraderFunction = Callable[..., Any]


class GraderError(UsageError):
    """A grader raised an exception, or gave something other than one score for each completion."""


@dataclass(frozen=True)
class TrainerState:
    """The `trainer_state` keyword."""

    global_step: int = 0
    max_steps: int = -1
    epoch: float = 0.0


class Grader(ABC):
    """A grader with options, which a config can give by its class name."""

    @abstractmethod
    def __call__(
        self, completions: Sequence[str | list[Message]], **columns: Any
    ) -> Scores | Awaitable[Scores]:
        """One score for each completion, or None where this grader does not apply."""

    def check(self, row: Row) -> None:  # noqa: B027
        """Raise `RowError` if the row lacks what grading it needs. Called before training."""

    def place(self, device: torch.device, dtype: torch.dtype) -> None:  # noqa: B027
        """Move any model to `device`, to compute in `dtype`. Called before and after a run."""


def reply_text(completion: str | list[Message]) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]
