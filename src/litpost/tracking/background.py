"""Keeps a tracking server's troubles out of training."""

import warnings
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from threading import Event, Thread
from typing import Any

from lightning.pytorch.loggers import Logger, MLFlowLogger

from litpost.checkpoints.settings import without_secrets
from litpost.errors import printable

# How long the end of a run waits while no call succeeds.
PATIENCE_SECONDS = 30.0
_WRITERS = ("log_metrics", "log_hyperparams", "after_save_checkpoint", "finalize")


class Background:
    """While it lasts, a logger's writes run in order on a thread, and one that fails is only a warning."""

    def __init__(self, logger: MLFlowLogger) -> None:
        self.logger = logger
        self._calls: SimpleQueue[Callable[[], Any] | None] = SimpleQueue()
        self._progress, self._has_warned = Event(), False
        self._thread = Thread(target=self._work, daemon=True)
        self._thread.start()
        self.originals = {name: getattr(logger, name) for name in _WRITERS}
        vars(logger).update({name: partial(self.submit, call) for name, call in self.originals.items()})
        vars(logger).update(finalize=self._finalize, _background=self)

    def submit(self, call: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
        self._calls.put(partial(call, *arguments, **keywords))

    def _finalize(self, status: str) -> None:
        self.submit(self.originals["finalize"], status)
        self._calls.put(None)
        for name in (*_WRITERS, "_background"):
            delattr(self.logger, name)
        while self._thread.is_alive():
            if not self._progress.wait(PATIENCE_SECONDS):
                return self._warn("no answer")
            self._progress.clear()
            self._thread.join(0.05)
        return None

    def _work(self) -> None:
        for call in iter(self._calls.get, None):
            try:
                call()
            except Exception as error:  # The client raises its own errors, and those of all that it uses.
                self._warn(" ".join(str(error).split()))
            else:
                self._progress.set()
        self._progress.set()

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = f"MLflow is missing some of this run's logs, and training goes on: {reason:.300}"
            warnings.warn(printable(without_secrets(message)), stacklevel=1)


def defer(logger: Logger, call: Callable[[], Any]) -> None:
    """After the logger's earlier writes, wherever those run."""
    if background := getattr(logger, "_background", None):
        background.submit(call)
    else:
        call()
