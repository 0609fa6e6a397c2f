"""Reading prompts, a pack at a time and only when they are next in line."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from litpost.data.planning import Cutter
from litpost.data.tree import PrefixTree
from litpost.hardware import to_device
from litpost.models.attention import Forward, LayerOptions
from litpost.models.tree_attention import TreeAttention
from litpost.sampling.drafts import Draft
from litpost.sampling.memory import ContinuedAttention, Memory


@dataclass
class Prefilled:
    """A prompt that has been read, and its samples that still wait for a slot."""

    memory: Memory
    last_hidden: Tensor
    waiting: list[Draft]


def read_new(
    model: Forward, groups: list[list[Draft]], budget: int, device: torch.device
) -> Iterator[Prefilled]:
    """As prefix trees."""
    for run in Cutter([[group[0].prompt] for group in groups], share_prefixes=True).under(budget):
        tree = PrefixTree([groups[index][0].prompt for index in run])
        attention = _RecordingAttention(tree, device)
        ids, positions = (to_device(array, device) for array in (tree.ids, tree.positions))
        hidden = model(ids, positions, attention)
        for index, path in zip(run, tree.paths, strict=True):
            nodes = to_device(path, device)
            opening = [tensor.index_select(0, nodes) for tensor in attention.recorded]
            memory = Memory(groups[index][0].prompt, opening, [each[:0] for each in opening])
            yield Prefilled(memory, hidden[path[-1]], groups[index])


def read_on(
    model: Forward, groups: list[tuple[Memory, list[Draft]]], budget: int, device: torch.device
) -> Iterator[Prefilled]:
    """Only the tokens that each prompt adds to its memory."""
    pending = groups[::-1]
    while pending:
        run, places = list[tuple[Memory, list[Draft]]](), list[np.ndarray]()
        while pending:
            memory, group = pending[-1]
            new = np.arange(len(memory.ids), len(group[0].prompt))
            if run and sum(map(len, places)) + len(new) > budget:
                break
            run.append(pending.pop())
            places.append(new)
        ids = np.concatenate([group[0].prompt[new] for (_, group), new in zip(run, places, strict=True)])
        attention = ContinuedAttention([memory for memory, _ in run], list(map(len, places)))
        tensors = (to_device(array, device).long() for array in (ids, np.concatenate(places)))
        hidden = model(next(tensors), next(tensors), attention).split(attention.counts)
        for (memory, group), own, states in zip(run, attention.own, hidden, strict=True):
            yield Prefilled(Memory(group[0].prompt, memory.opening, own), states[-1], group)


class _RecordingAttention(TreeAttention):
    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        super().__init__(tree, device)
        self.recorded: list[Tensor] = []

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        self.recorded += [key.contiguous(), value.contiguous()]
        return super().__call__(query, key, value, options)
