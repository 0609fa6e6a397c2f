"""What a loss hands to the step: a sum, and what to divide it by."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Unit:
    """What a loss is a mean over, as a function that counts it in one item."""

    count: Callable[[Any], int]

    TOKENS: ClassVar["Unit"]
    SEQUENCES: ClassVar["Unit"]
    ITEMS: ClassVar["Unit"]  # Conversations, pairs or trajectories.

    def total(self, items: Sequence[Any]) -> int:
        return sum(map(self.count, items))


Unit.TOKENS = Unit(lambda item: sum(sequence.target_count for sequence in item.sequences))
Unit.SEQUENCES = Unit(lambda item: len(item.sequences))
Unit.ITEMS = Unit(lambda item: 1)


class Term(NamedTuple):
    """A loss summed over one pack. The step divides it by the whole update's count of `unit`."""

    total: Tensor
    unit: Unit


def run_sums(values: Tensor, lengths: Sequence[int]) -> Tensor:
    """The sum of each consecutive run of `values`."""
    return torch.stack([run.sum() for run in values.split(list(lengths))])


def run_means(values: Tensor, lengths: Sequence[int]) -> Tensor:
    return torch.stack([run.mean() for run in values.split(list(lengths))])


def spread(values: Tensor, lengths: Sequence[int]) -> Tensor:
    """Each value, repeated over its run."""
    return torch.cat([value.expand(length) for value, length in zip(values, lengths, strict=True)])
