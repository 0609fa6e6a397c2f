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


def rewards_to_come(turn_rewards: Sequence[Sequence[float]], group_size: int) -> Tensor:
    """[turns, groups, samples]: each episode's rewards from that turn on. NaN for an unscored episode.

    One that has ended stands there with its whole reward, less what those still going have had on average.
    Against it, they are then compared by whole rewards, so that more turns are neither a gain nor a loss.
    """
    longest = max(map(len, turn_rewards))
    totals = np.array([sum(each) for each in turn_rewards]).reshape(-1, group_size)
    earlier = np.full((longest, len(turn_rewards)), np.nan)
    for episode, rewards in enumerate(turn_rewards):
        if not math.isnan(sum(rewards)):
            earlier[: len(rewards), episode] = np.cumsum([0, *rewards[:-1]])
    had = torch.from_numpy(earlier).view(longest, -1, group_size)
    return torch.from_numpy(totals) - had.where(~had.isnan(), had.nanmean(-1, keepdim=True).nan_to_num())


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
