"""What an environment is."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from litpost.data import Row
from litpost.data.chat import Message, Tools
from litpost.data.rows import Content
from litpost.errors import require


@dataclass(frozen=True)
class Step:
    """An environment's answer to one assistant turn.

    Attributes:
        observation: A user's text, or user and tool messages. With none, the episode ends.
        score: What this turn earned.
        done: End the episode, even though there is an observation.
        replaces_history: The observation is the whole conversation from now on, as after a summary.
    """

    observation: Content | None = None
    score: float | None = None
    done: bool = False
    replaces_history: bool = False

    def __post_init__(self) -> None:
        require(
            isinstance(self.done, bool | np.bool_),
            f"Step's done must be true or false, not {self.done!r:.40}.",
        )


class Environment(ABC):
    """Takes turns with the model. Each episode has an instance of its own, and any method may be async.

    Attributes:
        tools: JSON schemas to show the model, read after `reset`. Its calls come as `tool_calls`.
        rng: Seeded by the run, the step and the row, so that the episodes of a group start alike.
        baselines: The names of the scripted policies that `act` knows.
    """

    tools: Tools = None
    rng: np.random.Generator
    baselines: ClassVar[tuple[str, ...]] = ()

    def reset(self, row: Row) -> Content | Awaitable[Content | None] | None:
        """The opening: a user's text, or messages. None stands for the row's own prompt."""
        return None

    @abstractmethod
    def step(self, message: Message) -> Step | Awaitable[Step]:
        """Answer the assistant's `message`."""

    def final_score(self) -> float | Awaitable[float | None] | None:
        """Added to the last turn's score, however the episode ended."""
        return None

    def metrics(self) -> Mapping[str, float]:
        """Figures about the finished episode, such as `success`, which are logged and never trained on."""
        return {}

    def close(self) -> Awaitable[None] | None:
        """Called once for each episode, after its grading, whatever went wrong."""
        return None

    def check(self, row: Row) -> None:  # noqa: B027
        """Raise `RowError` if the row cannot be played. Called before training, on the instance given."""

    def act(self, baseline: str) -> str:
        """What that scripted policy would say now."""
        raise NotImplementedError

    @property
    def subject(self) -> Any:
        """What graders get in `environments`."""
        return self
