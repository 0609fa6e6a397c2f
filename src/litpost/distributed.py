"""The little that litpost asks of `torch.distributed`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

from litpost.errors import UsageError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process among those that share a run."""

    index: int = 0
    count: int = 1

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order. All ranks must call it."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value)
        return values

    def on_first(self, action: Callable[[], T]) -> T:
        """Only the first rank acts. All get its result or its `UsageError`, and all must call this."""
        if self.count == 1:
            return action()
        try:
            outcome: Any = action() if self.index == 0 else None
        except UsageError as error:
            outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, UsageError):
            raise outcome
        return outcome

    def wait_for_first(self, event: str) -> None:
        """Returns once the first rank has come this far. That rank never waits, so it may call this alone."""
        if self.count > 1 and dist.is_initialized() and (world := dist.group.WORLD):
            store = world.get_group_store()
            key = f"litpost/{event}/done/{store.add(f'litpost/{event}/{self.index}', 1)}"
            if self.index == 0:
                store.set(key, "")
            store.wait([key])

    def share(self, items: list[T]) -> list[T]:
        """This rank's run of neighbouring items. The runs differ in length by at most one."""
        return items[len(items) * self.index // self.count : len(items) * (self.index + 1) // self.count]
