"""Losses on preferences. Tensors are [pairs, 2], with the chosen reply first, unless they say otherwise."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from litpost.errors import require


class Replies(NamedTuple):
    """Log-probabilities summed over each reply, less the reference's if there is one; and token counts."""

    log_ratios: Tensor
    lengths: Tensor


def margins(rewards: Tensor) -> Tensor:
    return rewards[:, 0] - rewards[:, 1]


def wins(leads: Tensor) -> Tensor:
    """1 for each lead above 0, and a half for a tie, as guessing would get. Mere rounding is no lead."""
    return (leads.sign() * (leads.abs() > 1e-5) + 1) / 2


class PreferenceLoss(ABC):
    needs_reference = True
    default_beta = 0.1
    default_sft_weight = 0.0

    def rewards(self, replies: Replies, beta: float) -> Tensor:
        """The reward that the policy implies for each reply."""
        return beta * replies.log_ratios

    @abstractmethod
    def __call__(self, rewards: Tensor, beta: float) -> Tensor:
        """Each pair's loss."""


class _PerToken(PreferenceLoss):
    def rewards(self, replies: Replies, beta: float) -> Tensor:
        return beta * replies.log_ratios / replies.lengths


class Sigmoid(PreferenceLoss):
    """-(1 - e) log s(z) - e log s(-z), where z is the margin. With e = 0 it is DPO (arXiv:2305.18290).

    Args:
        label_smoothing: e, the chance that a pair's label is wrong.
    """

    def __init__(self, label_smoothing: float = 0.0) -> None:
        require(
            0 <= label_smoothing < 0.5, f"label_smoothing must be from 0 to below 0.5; got {label_smoothing}."
        )
        self.label_smoothing = label_smoothing

    def __call__(self, rewards: Tensor, beta: float) -> Tensor:
        margin, wrong = margins(rewards), self.label_smoothing
        return -(1 - wrong) * logsigmoid(margin) - wrong * logsigmoid(-margin)


class Robust(Sigmoid):
    """(-(1 - e) log s(z) + e log s(-z)) / (1 - 2e): unbiased under flipped labels (arXiv:2403.00409).

    Args:
        label_smoothing: e, the chance that a pair's label is wrong.
    """

    def __init__(self, label_smoothing: float = 0.1) -> None:
        super().__init__(label_smoothing)

    def __call__(self, rewards: Tensor, beta: float) -> Tensor:
        margin, wrong = margins(rewards), self.label_smoothing
        return (-(1 - wrong) * logsigmoid(margin) + wrong * logsigmoid(-margin)) / (1 - 2 * wrong)


class Hinge(PreferenceLoss):
    """max(0, 1 - z) (arXiv:2309.06657)."""

    def __call__(self, rewards: Tensor, beta: float) -> Tensor:
        return (1 - margins(rewards)).relu()


class IPO(_PerToken):
    """((z - 1/2) / beta)^2, on log-ratios per token (arXiv:2310.12036)."""

    def __call__(self, rewards: Tensor, beta: float) -> Tensor:
        return ((margins(rewards) - 0.5) / beta).square()


class APOZero(PreferenceLoss):
    """Raises the chosen reply and lowers the rejected, for data better than the model (arXiv:2408.06266)."""

    def __call__(self, rewards: Tensor, beta: float) -> Tensor:
        return (-rewards[:, 0]).sigmoid() + rewards[:, 1].sigmoid()


class APODown(PreferenceLoss):
    """Lowers both replies and the rejected more, for data worse than the model (arXiv:2408.06266)."""

    def __call__(self, rewards: Tensor, beta: float) -> Tensor:
        return rewards[:, 0].sigmoid() + (-margins(rewards)).sigmoid()


class SimPO(_PerToken):
    """-log s(z - gamma), on log-probabilities per token and with no reference (arXiv:2405.14734).

    Args:
        gamma: The margin to aim for.
    """

    needs_reference = False
    default_beta = 2.0

    def __init__(self, gamma: float = 0.5) -> None:
        require(gamma >= 0, f"gamma must not be negative; got {gamma}.")
        self.gamma = gamma

    def __call__(self, rewards: Tensor, beta: float) -> Tensor:
        return -logsigmoid(margins(rewards) - self.gamma)


class ORPO(_PerToken):
    """-beta log s(log odds ratio) beside the SFT term, with no reference (arXiv:2403.07691)."""

    needs_reference = False
    default_sft_weight = 1.0

    def __call__(self, rewards: Tensor, beta: float) -> Tensor:
        # A reply that the model is sure of would have infinite odds.
        log_probs = (rewards / beta).clamp(max=-torch.finfo(torch.float32).eps)
        return -beta * logsigmoid(margins(log_probs - (-log_probs.expm1()).log()))
