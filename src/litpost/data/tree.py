"""Prefix trees: sequences laid out so that a shared prefix appears once."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from litpost.data.sequences import Ids, as_ids, shared_length


def branches(sequences: Sequence[Ids]) -> Iterator[tuple[int, int]]:
    """Each sequence's index in depth-first order, and how many tokens it shares with the one before."""
    previous = as_ids([])
    for index in sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes()):
        yield index, shared_length(previous, sequences[index])
        previous = sequences[index]


def tree_size(sequences: Sequence[Ids]) -> int:
    return sum(len(sequences[index]) - shared for index, shared in branches(sequences))


class PrefixTree:
    """The distinct prefixes of some sequences, one node each, in depth-first order.

    Node `i` may attend to node `j` exactly when `j <= i < subtree_ends[j]`.

    Attributes:
        ids: The token of each node.
        positions: Its depth, which is its position in every sequence through it.
        subtree_ends: One past its last descendant.
        paths: The nodes of each sequence, in the order given.
        runs: Consecutive stretches of nodes, as (length, path from the root to the stretch's end).
    """

    def __init__(self, sequences: Sequence[Ids]) -> None:
        order = list(branches(sequences))
        size = sum(len(sequences[index]) - shared for index, shared in order)
        self.ids, self.positions, self.subtree_ends = np.empty((3, size), dtype=np.int64)
        path = np.arange(0)
        self.paths = [path] * len(sequences)
        self.runs: list[tuple[int, NDArray[np.int64]]] = []
        start = 0
        for index, shared in order:
            ids = sequences[index]
            end = start + len(ids) - shared
            path = self.paths[index] = np.concatenate([path[:shared], np.arange(start, end)])
            self.ids[start:end] = ids[shared:]
            self.positions[start:end] = np.arange(shared, len(ids))
            self.subtree_ends[path] = end
            if end > start:
                self.runs.append((end - start, path))
            start = end

    def __len__(self) -> int:
        return len(self.ids)
