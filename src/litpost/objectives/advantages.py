"""From the rewards of a group of samples to their advantages."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from litpost.errors import require


def flat_groups(rewards: Tensor) -> Tensor:
    """Which groups of `rewards` [groups, samples] have no two scores that differ."""
    highest = rewards.nan_to_num(nan=-torch.inf).amax(-1)
    lowest = rewards.nan_to_num(nan=torch.inf).amin(-1)
    return highest <= lowest


def rewards_to_come(turn_rewards: Sequence[Sequence[float]]) -> Tensor:
    """[turns, episodes]: each episode's rewards from that turn on.

    Past its end, an episode keeps the value of its last turn. So with one reward at the end, every turn is
    compared as the whole episode is, however many turns each took.
    """
    longest = max(1, *map(len, turn_rewards))
    rows = [np.cumsum(np.array(each or [math.nan], np.float64)[::-1])[::-1] for each in turn_rewards]
    return torch.from_numpy(np.stack([np.pad(row, (0, longest - len(row)), "edge") for row in rows], 1))


class Advantages(ABC):
    @abstractmethod
    def __call__(self, rewards: Tensor) -> Tensor:
        """Map rewards [groups, samples] to advantages of that shape. NaN marks an unscored sample."""


class GroupRelative(Advantages):
    """A = (reward - group mean) / (group standard deviation + epsilon), as in arXiv:2402.03300.

    An unscored sample stays out of its group's statistics and gets 0.

    Args:
        scale: Divide by the group's standard deviation (with Bessel's correction).
        epsilon: Added to the standard deviation.
    """

    def __init__(self, scale: bool = True, epsilon: float = 1e-4) -> None:
        require(epsilon >= 0, f"epsilon must not be negative; got {epsilon}.")
        self.scale = scale
        self.epsilon = epsilon

    def __call__(self, rewards: Tensor) -> Tensor:
        scored = ~rewards.isnan()
        advantages = rewards - rewards.nanmean(-1, keepdim=True)
        if self.scale:
            variance = advantages.square().nansum(-1, keepdim=True) / (scored.sum(-1, keepdim=True) - 1)
            advantages = advantages / (variance.sqrt() + self.epsilon)
        # Compared, not subtracted: the mean of equal rewards is not always that reward.
        return advantages.where(scored & ~flat_groups(rewards)[:, None], 0.0)


class LeaveOneOut(Advantages):
    """A = reward - the mean of the group's other rewards, as in RLOO (arXiv:2402.14740)."""

    def __call__(self, rewards: Tensor) -> Tensor:
        scored = (~rewards.isnan()).sum(-1, keepdim=True)
        return GroupRelative(scale=False)(rewards) * scored / (scored - 1).clamp(min=1)
