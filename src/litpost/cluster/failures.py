"""An error on one rank ends them all."""

import atexit
import os
import sys
import threading
import time
import traceback
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer

from litpost.distributed import Ranks, store_key
from litpost.errors import RunStopped, UsageError, printable

# Time for a rank to meet the same error and raise it in the ordinary way.
GRACE_SECONDS = 3.0
_FOREVER = timedelta(days=20)


class RankError(UsageError):
    """Another rank failed first."""


class FailTogether(Callback):
    """A thread on each rank waits for word of a failure, because the rank itself may wait for hours.

    Word travels through the process group's store. A store that goes away means that the first rank died.
    """

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        assert dist.group.WORLD is not None
        self._ranks = Ranks(trainer.global_rank, trainer.world_size)
        self._ranks.begin_run()
        store: Any = dist.group.WORLD.get_group_store()
        self._store = store
        self._first_key = store_key("first failure")
        self._keys = [store_key(f"wake {rank}") for rank in range(trainer.world_size)]
        self._own_key = self._keys[trainer.global_rank]
        self._first_failure = ""
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._watch, args=[store.clone()], daemon=True)
        self._thread.start()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._stop_watching()
        self._ranks.leave_together()  # Or the first rank's exit would look like its death.

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        # A rank that fails cannot call `leave_together`, so it gives gloo's threads time instead.
        atexit.register(time.sleep, 0.2)
        if self._thread is None:
            return
        if isinstance(exception, RunStopped):
            self._stop_watching()
            return
        summary = "".join(traceback.format_exception_only(exception)).strip()
        failure = printable(f"Rank {trainer.global_rank} failed: {summary}")
        with suppress(dist.DistError):
            failure = self._store.compare_set(self._first_key, "", failure).decode()
            self._store.multi_set(self._keys, [failure] * len(self._keys))
            if trainer.is_global_zero:  # The store ends with this process.
                self._store.wait([f"{key} heard" for key in self._keys], timedelta(seconds=GRACE_SECONDS))
        self._stop_watching()
        # A broken connection is only the echo of the first error.
        if not self._first_failure.endswith(printable(summary)) and self._first_failure:
            raise RankError(self._first_failure) from None

    def _stop_watching(self) -> None:
        if self._thread is not None:
            self._is_over.set()
            with suppress(dist.DistError):
                self._store.compare_set(self._own_key, "", "")
            self._thread.join()
            self._thread = None
            del self._store, self._is_over  # Neither can be pickled.

    def _watch(self, store: dist.Store) -> None:
        while True:
            try:
                store.wait([self._own_key], _FOREVER)
                self._first_failure = store.get(self._own_key).decode()
                store.set(f"{self._own_key} heard", "")
            except dist.DistStoreError:  # Timed out.
                continue
            except dist.DistError:
                self._first_failure = self._first_failure or "Rank 0 has died."
            break
        if not self._is_over.wait(GRACE_SECONDS):
            print(f"litpost: error: {self._first_failure}", file=sys.stderr, flush=True)
            os._exit(1)
