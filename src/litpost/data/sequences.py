"""Token sequences, the one form in which every algorithm meets the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ids = NDArray[np.int32]


def as_ids(ids: ArrayLike) -> Ids:
    return np.asarray(ids, dtype=np.int32)


def shared_length(first: Ids, second: Ids) -> int:
    """The length of the prefix that two sequences have in common."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


@dataclass(frozen=True, eq=False)
class TokenSequence:
    """Token ids, and which of them the loss applies to."""

    ids: Ids
    trained: NDArray[np.bool_]

    @classmethod
    def of_completion(cls, prompt: ArrayLike, completion: ArrayLike) -> Self:
        prompt_ids = as_ids(prompt)
        ids = np.concatenate([prompt_ids, as_ids(completion)])
        return cls(ids, np.arange(len(ids)) >= len(prompt_ids))

    def __reduce__(self) -> tuple[Any, tuple[bytes, bytes]]:
        """NumPy's own pickles are several times slower."""
        return _from_bytes, (as_ids(self.ids).tobytes(), self.trained.tobytes())

    @property
    def target_positions(self) -> NDArray[np.intp]:
        """Where the trained tokens are. Nothing predicts the first token, so it is never one."""
        return np.flatnonzero(self.trained[1:]) + 1

    @cached_property
    def target_count(self) -> int:
        return len(self.target_positions)

    @cached_property
    def inputs(self) -> Ids:
        """What the model must read: everything before the last trained token."""
        return self.ids[: self.target_positions[-1] if self.target_count else 0]

    def truncated(self, max_length: int) -> "TokenSequence":
        return TokenSequence(self.ids[:max_length], self.trained[:max_length])


def _from_bytes(ids: bytes, trained: bytes) -> TokenSequence:
    return TokenSequence(np.frombuffer(ids, np.int32).copy(), np.frombuffer(trained, bool).copy())


class Item(Protocol):
    """Sequences that one loss needs together: a conversation, a preference pair or a trajectory."""

    @property
    def sequences(self) -> Sequence[TokenSequence]: ...


ItemT = TypeVar("ItemT", bound=Item)
