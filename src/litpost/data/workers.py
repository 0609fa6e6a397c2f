"""One function over many chunks, on every core."""

import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from threading import Thread
from typing import Any, TypeVar

T = TypeVar("T")
_MOST_WORKERS = 32
_work: Callable[[Any], Any]


def in_parallel(work: Callable[[Any], T], chunks: Iterable[Any]) -> Iterator[T]:
    """In order, with only a few in hand. Workers are forked, so `work` need not be picklable."""
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    if (count := min(len(os.sched_getaffinity(0)), _MOST_WORKERS) if can_fork else 1) == 1:
        yield from map(work, chunks)
        return
    pending: deque[Future[T]] = deque()
    with ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start, (work,)) as pool:
        for chunk in chunks:
            pending.append(pool.submit(_run, chunk))
            if len(pending) > 2 * count:
                yield pending.popleft().result()
        yield from (each.result() for each in pending)


def _start(work: Callable[[Any], Any]) -> None:
    global _work
    _work, os.environ["TOKENIZERS_PARALLELISM"] = work, "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    """Or a killed job's workers would hold its lock on the cache for ever."""
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _run(chunk: Any) -> Any:
    return _work(chunk)
