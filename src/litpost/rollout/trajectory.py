"""The one record of an episode, for every RL algorithm."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from litpost.data import TokenSequence
from litpost.data.chat import Message
from litpost.graders import Grade
from litpost.graders.interface import reply_text


@dataclass(eq=False)
class Trajectory:
    """An episode and its grades.

    Attributes:
        row: The prompt's place in its batch.
        sample: Which of that prompt's samples this is.
        messages: The whole conversation.
        opening: How many of those came before the model's first turn.
        sequences: The ids that were read and sampled, never re-tokenised text. The sampled ones are trained.
        sampler_log_probs: One for each sampled token.
        turn_lengths: The tokens sampled in each turn.
        turn_scores: What the environment gave each turn.
        finished: False if a limit on tokens cut it off.
        out_of_turns: Whether the limit on turns ended it.
        reward: The environment's scores and the graders' weighted sum. NaN if it failed or none scored it.
        grades: Each grader's value and reasoning. NaN where it gave none.
        metrics: The environment's figures.
        extras: What graders attached with `log_extra`.
        error: Why it failed, if it did.
    """

    row: int
    sample: int
    messages: list[Message] = field(default_factory=list)
    opening: int = 0
    sequences: list[TokenSequence] = field(default_factory=list)
    sampler_log_probs: NDArray[np.float32] = field(default_factory=lambda: np.empty(0, np.float32))
    turn_lengths: list[int] = field(default_factory=list)
    turn_scores: list[float] = field(default_factory=list)
    finished: bool = True
    out_of_turns: bool = False
    reward: float = math.nan
    grades: dict[str, Grade] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)
    error: str | None = None

    @property
    def sampled_tokens(self) -> int:
        return len(self.sampler_log_probs)

    @property
    def text(self) -> str:
        """What the model wrote last."""
        return reply_text(self.messages)
