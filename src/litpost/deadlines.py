"""Calls into users' code that end at a deadline."""

import asyncio
import ctypes
import inspect
import os
import signal
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any

from litpost.errors import UsageError

_REPEAT_SECONDS = 0.25
_USERS = "users"
_loops: dict[tuple[int, str], tuple[asyncio.AbstractEventLoop, threading.Thread]] = {}
_changing_loops = threading.Lock()


class Overdue(BaseException):
    """Raised inside a late call. Not an `Exception`, which the call might catch and pass over."""


@contextmanager
def deadline(seconds: float | None) -> Iterator[None]:
    """Stops the block with a `TimeoutError`.

    On the main thread a signal does it, which also ends a sleep, a read or a regular expression. On
    another, the block stops at its next line of Python.
    """
    if seconds is None:
        yield
        return
    thread, due, is_over = threading.get_ident(), time.monotonic() + seconds, threading.Event()
    by_signal = threading.current_thread() is threading.main_thread() and hasattr(signal, "SIGVTALRM")
    leaving = threading.Lock()

    def on_signal(*_: Any) -> None:
        if time.monotonic() >= due and not is_over.is_set():
            raise Overdue

    def watch() -> None:
        while not is_over.wait(max(due - time.monotonic(), _REPEAT_SECONDS)):
            with leaving:
                if is_over.is_set():
                    break
                if by_signal:
                    signal.pthread_kill(thread, signal.SIGVTALRM)
                else:
                    _interrupt(thread)

    if by_signal:
        # Not SIGALRM, which graders use. The kernel's timer reaches code that never lets the watcher run.
        previous = signal.signal(signal.SIGVTALRM, on_signal)
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds, _REPEAT_SECONDS)
    threading.Thread(target=watch, daemon=True).start()
    try:
        try:
            yield
        finally:
            with leaving:
                is_over.set()
    except Overdue:
        raise late(seconds) from None
    finally:
        is_over.set()
        if by_signal:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, previous if callable(previous) else signal.SIG_IGN)


def _interrupt(thread: int) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Overdue))


def late(seconds: float | None) -> TimeoutError:
    return TimeoutError(f"no answer within the deadline of {seconds:g} s")


def in_background(call: Awaitable[Any], seconds: float | None, owner: str = _USERS) -> Future:
    """Runs it on an event loop, and cancels it at the deadline."""

    async def bounded() -> Any:
        try:
            async with asyncio.timeout(seconds) as limit:
                return await call
        except TimeoutError:
            if limit.expired():
                raise late(seconds) from None
            raise

    return asyncio.run_coroutine_threadsafe(bounded(), _event_loop(owner))


class Pending:
    """A call that has begun. Whatever it does, `result` comes back soon after its deadline."""

    def __init__(self, future: Future, seconds: float | None) -> None:
        self.future = future
        self._seconds = seconds
        self._due = None if seconds is None else time.monotonic() + seconds + 4 * _REPEAT_SECONDS

    def result(self) -> Any:
        if not wait([self.future], self._due and max(self._due - time.monotonic(), 0)).done:
            self.future.cancel()
            free_event_loop()
            raise late(self._seconds)
        return self.future.result()


class Worker:
    """A thread for one object's calls, sync or async, since objects such as connections keep to one."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future] | None] = SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    def start(self, call: Callable[[], Any]) -> Pending:
        self._calls.put((call, future := Future[Any]()))
        return Pending(future, self.seconds)

    def retire(self) -> None:
        self._calls.put(None)

    def _work(self) -> None:
        for call, future in iter(self._calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    with deadline(self.seconds):
                        result = settled(call())
                    future.set_result(result)
                except BaseException as error:
                    future.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))


def settled(result: Any) -> Any:
    """The result of a call that may have been async."""
    if not inspect.isawaitable(result):
        return result
    future = in_background(result, None)
    try:
        while not wait([future], _REPEAT_SECONDS).done:  # In short waits, so that a deadline can stop it.
            pass
        return future.result()
    finally:
        future.cancel()


def account_of(error: BaseException) -> str:
    """What was raised, and where."""
    if isinstance(error, UsageError):
        return f"an error: {error}"
    text = f"{type(error).__name__}: {error}"
    places = [each for each in traceback.extract_tb(error.__traceback__) if each.filename != __file__]
    if isinstance(error, TimeoutError) or not places:
        return text
    return f"{text} (in {places[-1].name}, {places[-1].filename}, line {places[-1].lineno})"


def free_event_loop() -> None:
    """If async code has blocked the users' loop, interrupts it, and gives later calls another."""
    with _changing_loops:
        if running := _loops.get(key := (os.getpid(), _USERS)):
            running[0].call_soon_threadsafe((answered := threading.Event()).set)
            if not answered.wait(4 * _REPEAT_SECONDS):
                _interrupt(_loops.pop(key)[1].ident or 0)


def _event_loop(owner: str) -> asyncio.AbstractEventLoop:
    """It lasts as long as the process, since clients bind to theirs. A notebook's own is already busy."""
    with _changing_loops:
        if (key := (os.getpid(), owner)) not in _loops:
            loop = asyncio.new_event_loop()
            _loops[key] = loop, threading.Thread(target=loop.run_forever, daemon=True)
            _loops[key][1].start()
        return _loops[key][0]
