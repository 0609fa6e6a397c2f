"""Credit for each sampled token, with a critic."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


def generalised_advantages(
    rewards: Tensor, values: Tensor, lengths: Sequence[int], gamma: float, lambda_: float
) -> Tensor:
    """A_t = r_t + gamma V_(t+1) - V_t + gamma lambda A_(t+1), with V = 0 past the end (arXiv:1506.02438).

    The tensors hold the actions of episodes of these `lengths`. Other tokens are not there to take a step.
    """
    rewards, values = (pad_sequence(list(each.split(list(lengths)))) for each in (rewards, values))
    advantages = rewards - values
    advantages[:-1] += gamma * values[1:]
    for step in reversed(range(len(advantages) - 1)):
        advantages[step] += gamma * lambda_ * advantages[step + 1]
    return torch.cat([column[:length] for column, length in zip(advantages.T, lengths, strict=True)])


def whitened(values: Tensor) -> Tensor:
    """With mean 0 and variance 1."""
    centred = values - values.mean()
    return centred * (centred.square().sum() / max(len(values) - 1, 1) + 1e-8).rsqrt()


def explained_variance(values: Tensor, returns: Tensor) -> Tensor:
    """1 for a perfect critic, 0 for one that always gives the mean return."""
    return 1 - (values - returns).square().mean() / (returns.var(correction=0) + 1e-8)


def clipped_value_loss(
    values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None
) -> tuple[Tensor, Tensor]:
    """Half the squared error, with no credit for moving more than `clip`; and whether that applied."""
    error = (values - returns).square()
    near = values if clip is None else values.clamp(old_values - clip, old_values + clip)
    clipped_error = (near - returns).square()
    return torch.maximum(error, clipped_error) / 2, clipped_error > error
