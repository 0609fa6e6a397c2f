"""A pack: the items of one forward pass."""

from collections.abc import Sequence
from functools import cached_property
from typing import Generic

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from litpost.data.sequences import ItemT
from litpost.data.tree import PrefixTree
from litpost.hardware import to_device
from litpost.objectives.terms import Unit, run_sums


class Pack(Generic[ItemT]):
    """Items that go through the model together.

    A per-token tensor holds one value for each trained token, item after item, with no padding.

    Attributes:
        is_filler: It repeats another pack's item, only to keep this rank in step, and must not count.
    """

    def __init__(self, items: Sequence[ItemT], device: torch.device, is_filler: bool = False) -> None:
        self.is_filler = is_filler
        self.items = items
        self.device = device
        self.sequences = [sequence for item in items for sequence in item.sequences]
        self.tokens_per_item = [Unit.TOKENS.count(item) for item in items]

    @cached_property
    def tree(self) -> PrefixTree:
        return PrefixTree([sequence.inputs for sequence in self.sequences])

    @cached_property
    def targets(self) -> Tensor:
        """The trained tokens' ids."""
        ids = np.concatenate([sequence.ids[sequence.target_positions] for sequence in self.sequences])
        return self.tensor(ids.astype(np.int64))

    def tensor(self, values: ArrayLike) -> Tensor:
        return to_device(values, self.device)

    def sum_per_sequence(self, per_token: Tensor) -> Tensor:
        return run_sums(per_token, [sequence.target_count for sequence in self.sequences])

    def sum_per_item(self, per_token: Tensor) -> Tensor:
        return run_sums(per_token, self.tokens_per_item)
