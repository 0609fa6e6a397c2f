"""Signals that ask a run to stop. The handlers only take note: the step in hand may be in a collective."""

import os
import signal
import threading
from types import FrameType
from typing import Any

REQUEUE = "SIGUSR1"
ALL = (REQUEUE, "SIGTERM", "SIGINT")

received: set[str] = set()
_replaced: dict[signal.Signals, Any] = {}


def listen(*names: str) -> None:
    if threading.current_thread() is threading.main_thread():
        for number in (signal.Signals[name] for name in names if hasattr(signal, name)):
            _replaced.setdefault(number, signal.signal(number, _note))


def stop_listening() -> None:
    received.clear()
    if threading.current_thread() is threading.main_thread():
        while _replaced:
            number, handler = _replaced.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _note(number: int, _: FrameType | None) -> None:
    name = signal.Signals(number).name
    if name == "SIGINT":
        if name in received:
            raise KeyboardInterrupt
        if os.environ.get("LOCAL_RANK", "0") == "0":  # Not `print`, which may be what was interrupted.
            os.write(2, b"\nSaving after this step. Press Ctrl-C again to quit without saving.\n")
    received.add(name)
