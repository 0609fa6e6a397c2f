"""Planning: pure functions from a global batch to the packs that each rank runs."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch

from litpost.data.pack import Pack
from litpost.data.sequences import Ids, ItemT, shared_length
from litpost.data.tree import tree_size
from litpost.distributed import Ranks
from litpost.objectives import Unit
from litpost.seeding import Seed, generator

T = TypeVar("T")


@dataclass(frozen=True)
class Update(Generic[ItemT]):
    """One optimizer update: this rank's packs, and the items of all ranks that its losses are a mean over."""

    packs: list[Pack[ItemT]]
    items: Sequence[ItemT]
    _counts: dict[Unit, int] = field(default_factory=dict, init=False)

    def count(self, unit: Unit) -> int:
        if unit not in self._counts:
            self._counts[unit] = unit.total(self.items)
        return self._counts[unit]


def measured(
    packs: Sequence[Pack[ItemT]], measure: Callable[[Pack[ItemT]], T]
) -> list[tuple[Pack[ItemT], T]]:
    """Runs `measure` on every pack, and gives each pack that counts with its result."""
    results = [(pack, measure(pack)) for pack in packs]
    return [(pack, result) for pack, result in results if not pack.is_filler]


def minibatches(items: Sequence[T], size: int | None, seed: Seed) -> list[list[T]]:
    """One shuffled pass over `items`. The last minibatch may be short."""
    if size is None or size >= len(items):
        return [list(items)]
    shuffled = [items[index] for index in generator(seed).permutation(len(items))]
    return [shuffled[start : start + size] for start in range(0, len(items), size)]


class Cutter:
    """Cuts items, each given as its input sequences, into runs of neighbours under a token budget.

    With `share_prefixes`, neighbours are items that start alike, and a run costs at most the size of
    its prefix tree. Without, they are items of like length, and a run costs its padded size.
    """

    def __init__(self, items: Sequence[Sequence[Ids]], share_prefixes: bool) -> None:
        self.items = items
        self.share_prefixes = share_prefixes
        self.widths = [max(map(len, item)) for item in items]
        if share_prefixes:
            self.order = sorted(range(len(items)), key=lambda index: items[index][0].tobytes())
            self.sizes = [tree_size(item) for item in items]
            self.overlaps = {
                after: shared_length(items[before][0], items[after][0])
                for before, after in zip(self.order, self.order[1:], strict=False)
            }
        else:
            self.order = sorted(range(len(items)), key=lambda index: -self.widths[index])
            self.sizes = [len(item) * width for item, width in zip(items, self.widths, strict=True)]

    def under(self, budget: int) -> list[list[int]]:
        """The fewest runs within `budget`, as indices. An item over the budget is a run of its own."""
        runs: list[list[int]] = []
        used = 0
        for index in self.order:
            if runs and (used := used + self._added_cost(index, runs[-1])) <= budget:
                runs[-1].append(index)
            else:
                runs.append([index])
                used = self.sizes[index]
        return runs

    def into(self, parts: int) -> list[list[int]]:
        """Exactly `parts` runs, the largest as small as it can be. The last ones may be empty."""
        ceiling = sum(map(len, self.items)) * max(self.widths, default=0)
        budget = bisect_left(range(ceiling), True, key=lambda budget: len(self.under(budget)) <= parts)
        runs = self.under(budget)
        return runs + [[] for _ in range(parts - len(runs))]

    def _added_cost(self, index: int, run: list[int]) -> int:
        if self.share_prefixes:
            return self.sizes[index] - self.overlaps[index]
        return len(self.items[index]) * self.widths[run[0]]


@dataclass(frozen=True)
class Planner:
    """Deals items to ranks by their tokens, and cuts this rank's share into packs.

    With `in_lockstep`, as sharded models need, fillers give every rank the same number of packs.
    """

    ranks: Ranks
    budget: int
    share_prefixes: bool
    device: torch.device
    in_lockstep: bool = False

    def update(self, items: Sequence[ItemT], needed: Callable[[ItemT], bool] | None = None) -> Update[ItemT]:
        """An update over `items`. Those that are not `needed` are counted but never computed."""
        return Update(self.packs([item for item in items if needed is None or needed(item)]), items)

    def packs(self, items: Sequence[ItemT]) -> list[Pack[ItemT]]:
        items = [item for item in items if any(sequence.target_count for sequence in item.sequences)]
        shares = [items]
        if self.ranks.count > 1:
            shares = [[items[index] for index in run] for run in self._cutter(items).into(self.ranks.count)]
        own = shares[self.ranks.index]
        packs = [Pack([own[index] for index in run], self.device) for run in self._runs(own)]
        if self.in_lockstep and (missing := max(len(self._runs(share)) for share in shares) - len(packs)):
            shortest = min(items, key=lambda item: sum(len(each.inputs) for each in item.sequences))
            packs += [Pack([shortest], self.device, is_filler=True)] * missing
        return packs

    def _runs(self, items: Sequence[ItemT]) -> list[list[int]]:
        return self._cutter(items).under(self.budget)

    def _cutter(self, items: Sequence[ItemT]) -> Cutter:
        inputs = [[sequence.inputs for sequence in item.sequences] for item in items]
        return Cutter(inputs, self.share_prefixes)
