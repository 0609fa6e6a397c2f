"""Policy-gradient losses. Every tensor holds one value for each sampled token."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from litpost.errors import require


class PolicyLoss(ABC):
    @abstractmethod
    def __call__(self, log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's loss, and whether it was clipped. A zero advantage must give a zero loss."""


class ClippedSurrogate(PolicyLoss):
    """-min(w A, clip(w, 1 - epsilon, 1 + epsilon_high) A) with w = p / p_old, as in arXiv:1707.06347.

    Args:
        epsilon: How far below 1 the ratio may fall before its gradient stops.
        epsilon_high: How far above 1 it may rise. Defaults to `epsilon`.
    """

    def __init__(self, epsilon: float = 0.2, epsilon_high: float | None = None) -> None:
        self.epsilon = epsilon
        self.epsilon_high = epsilon if epsilon_high is None else epsilon_high
        require(self.epsilon > 0 and self.epsilon_high > 0, "epsilon and epsilon_high must be above 0.")

    def __call__(self, log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor) -> tuple[Tensor, Tensor]:
        ratio = (log_probs - old_log_probs).exp()
        gain = ratio * advantages
        clipped_gain = ratio.clamp(1 - self.epsilon, 1 + self.epsilon_high) * advantages
        return -torch.minimum(gain, clipped_gain), clipped_gain < gain


def kl_estimate(log_probs: Tensor, old_log_probs: Tensor, reference_log_probs: Tensor) -> Tensor:
    """(exp x - x - 1) p / p_old with x = log(p_reference / p): estimates KL(policy || reference).

    The ratio keeps both the estimate and its gradient unbiased for tokens drawn from the old policy.
    """
    log_ratio = reference_log_probs - log_probs
    return (log_ratio.expm1() - log_ratio) * (log_probs - old_log_probs).exp()
