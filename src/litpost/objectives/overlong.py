"""What becomes of completions that near or reach the token limit."""

import math

from litpost.errors import require


class Overlong:
    """Lowers the reward of long completions, and can leave those that were cut off out of the loss.

    Args:
        penalty: Taken from the reward of a completion that was cut off.
        ramp: Over this many tokens before `max_new_tokens`, the penalty rises in a straight line from 0,
            for finished completions too, as in DAPO (arXiv:2503.14476).
        train_truncated: Whether a completion that was cut off is trained on. Either way, its reward
            counts in its group's baseline.
    """

    def __init__(self, penalty: float = 1.0, ramp: int = 0, train_truncated: bool = True) -> None:
        require(0 <= penalty < math.inf, f"penalty must be a number of at least 0; got {penalty}.")
        require(ramp >= 0, f"ramp must not be negative; got {ramp}.")
        self.penalty = penalty
        self.ramp = ramp
        self.train_truncated = train_truncated

    def __call__(self, length: int, finished: bool, max_new_tokens: int) -> float:
        """The amount to take from a completion's reward."""
        if not finished:
            return self.penalty
        return self.penalty * max(1 - (max_new_tokens - length) / self.ramp, 0.0) if self.ramp else 0.0
