"""What a loss hands to the step: a sum, and what to divide it by."""

from enum import Enum
from typing import NamedTuple

from torch import Tensor


class Unit(Enum):
    TOKENS = "trained tokens"
    SEQUENCES = "sequences"
    ITEMS = "items"  # conversations, pairs or trajectories


class Term(NamedTuple):
    """A loss summed over one pack. The step divides it by the whole update's count of `unit`."""

    total: Tensor
    unit: Unit
