"""Policy-gradient losses."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from litpost.errors import require
from litpost.objectives.averaging import Averaging, CompletionMean, TokenMean
from litpost.objectives.terms import run_means, run_sums, spread

# A ratio of exp(89) is infinite in fp32, and its gradient NaN even where it is clipped.
_LARGEST_LOG_RATIO = 40.0


class Actions(NamedTuple):
    """Sampled tokens. Each tensor holds one value for each token of completions of these `lengths`."""

    log_probs: Tensor
    old_log_probs: Tensor
    advantages: Tensor
    lengths: Sequence[int]


class PolicyLoss(ABC):
    default_averaging: Averaging = TokenMean()

    @abstractmethod
    def __call__(self, actions: Actions) -> tuple[Tensor, Tensor]:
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

    def __call__(self, actions: Actions) -> tuple[Tensor, Tensor]:
        ratio = self.log_ratios(actions).clamp(max=_LARGEST_LOG_RATIO).exp()
        gain = ratio * actions.advantages
        clipped_gain = ratio.clamp(1 - self.epsilon, 1 + self.epsilon_high) * actions.advantages
        return -torch.minimum(gain, clipped_gain), clipped_gain < gain

    def log_ratios(self, actions: Actions) -> Tensor:
        return actions.log_probs - actions.old_log_probs


class SequenceSurrogate(ClippedSurrogate):
    """The clipped surrogate with one ratio for a whole completion, as in GSPO (arXiv:2507.18071).

    Args:
        epsilon: How far below 1 the ratio may fall before its gradient stops.
        epsilon_high: How far above 1 it may rise. Defaults to `epsilon`.
        length_normalised: Take the geometric mean of the tokens' ratios. RLOO takes their product.
    """

    default_averaging = CompletionMean()

    def __init__(
        self, epsilon: float = 0.01, epsilon_high: float | None = None, length_normalised: bool = True
    ) -> None:
        super().__init__(epsilon, epsilon_high)
        self.length_normalised = length_normalised

    def log_ratios(self, actions: Actions) -> Tensor:
        combine = run_means if self.length_normalised else run_sums
        return spread(combine(super().log_ratios(actions), actions.lengths), actions.lengths)


class CISPO(PolicyLoss):
    """-min(w, max_ratio) A log p, with no gradient through w, so no token is dropped (arXiv:2506.13585).

    Args:
        max_ratio: The cap on w = p / p_old.
    """

    def __init__(self, max_ratio: float = 5.0) -> None:
        require(1 <= max_ratio < math.inf, f"max_ratio must be at least 1; got {max_ratio}.")
        self.max_ratio = max_ratio

    def __call__(self, actions: Actions) -> tuple[Tensor, Tensor]:
        ratio = (actions.log_probs.detach() - actions.old_log_probs).exp()
        weight = ratio.clamp(max=self.max_ratio) * actions.advantages
        return -weight * actions.log_probs, ratio > self.max_ratio


def kl_estimate(log_probs: Tensor, old_log_probs: Tensor, reference_log_probs: Tensor) -> Tensor:
    """(exp x - x - 1) p / p_old with x = log(p_reference / p): estimates KL(policy || reference).

    The ratio keeps both the estimate and its gradient unbiased for tokens drawn from the old policy.
    """
    log_ratio = reference_log_probs - log_probs
    return (log_ratio.expm1() - log_ratio) * (log_probs - old_log_probs).exp()
