"""The one record of an episode, for every RL algorithm."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from litpost.data import TokenSequence


@dataclass(eq=False)
class Trajectory:
    """An episode and its grades.

    Attributes:
        row: The prompt's place in its batch.
        sample: Which of that prompt's samples this is.
        sequences: The ids that were read and sampled, never re-tokenised text. The sampled ones are trained.
        sampler_log_probs: One for each sampled token.
        text: What the model wrote.
        finished: False if the token limit cut it off.
        reward: The graders' weighted sum, or NaN if none scored it.
        scores: Each grader's score, or NaN.
        extras: What graders attached with `log_extra`.
    """

    row: int
    sample: int
    sequences: list[TokenSequence]
    sampler_log_probs: NDArray[np.float32]
    text: str
    finished: bool
    reward: float = math.nan
    scores: dict[str, float] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)

    @property
    def sampled_tokens(self) -> int:
        return len(self.sampler_log_probs)
