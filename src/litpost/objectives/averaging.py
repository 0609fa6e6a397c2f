"""How the losses of sampled tokens become one number. The choice decides how length is weighted."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from litpost.objectives.terms import Term, Unit, run_means


class Averaging(ABC):
    @abstractmethod
    def __call__(self, losses: Tensor, lengths: Sequence[int], max_new_tokens: int) -> Term:
        """`losses` holds one value for each token of completions of these `lengths`."""


class TokenMean(Averaging):
    """The mean over all of an update's tokens, as in DAPO (arXiv:2503.14476)."""

    def __call__(self, losses: Tensor, lengths: Sequence[int], max_new_tokens: int) -> Term:
        return Term(losses.sum(), Unit.TOKENS)


class CompletionMean(Averaging):
    """The mean over each completion's tokens, then over completions, so that each counts alike."""

    def __call__(self, losses: Tensor, lengths: Sequence[int], max_new_tokens: int) -> Term:
        return Term(run_means(losses, lengths).sum(), Unit.ITEMS)


class FixedLengthMean(Averaging):
    """The sum over tokens divided by completions x `max_new_tokens`, as in Dr. GRPO (arXiv:2503.20783)."""

    def __call__(self, losses: Tensor, lengths: Sequence[int], max_new_tokens: int) -> Term:
        return Term(losses.sum() / max_new_tokens, Unit.ITEMS)
