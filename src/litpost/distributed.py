"""The little that litpost asks of `torch.distributed`."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

from litpost.errors import UsageError

T = TypeVar("T")
_run_name = ""
_last_barrier: Any = None


def store_key(name: str) -> str:
    return f"litpost/{_run_name}/{name}"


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

    def begin_run(self) -> None:
        """Gives this run keys of its own. Under torchrun, the store outlives a restart."""
        global _run_name
        _run_name = self.on_first(lambda: uuid.uuid4().hex)

    def wait_for_first(self, event: str) -> None:
        """Returns once the first rank has come this far. That rank never waits, so it may call this alone."""
        if self.count > 1 and dist.is_initialized() and (world := dist.group.WORLD):
            store = world.get_group_store()
            key = store_key(f"{event}/done/{store.add(store_key(f'{event}/{self.index}'), 1)}")
            if self.index == 0:
                store.set(key, "")
            store.wait([key])

    def leave_together(self) -> None:
        """A barrier after which the process may exit. All ranks must call it.

        gloo aborts a process if one of its threads frees a tensor while Python shuts down. A barrier owns
        the collectives that those threads still held, so keeping it leaves them nothing to free.
        """
        global _last_barrier
        if self.count == 1:
            return
        if dist.get_backend() == "nccl":
            dist.barrier()
        else:
            _last_barrier = dist.barrier(async_op=True)
            _last_barrier.wait()

    def share(self, items: list[T]) -> list[T]:
        """This rank's run of neighbouring items. The runs differ in length by at most one."""
        return items[len(items) * self.index // self.count : len(items) * (self.index + 1) // self.count]
