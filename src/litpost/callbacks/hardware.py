"""Watching every node's GPUs and memory."""

import warnings
from collections import defaultdict
from contextlib import suppress
from queue import SimpleQueue
from statistics import fmean
from threading import Event, Thread
from typing import Any

from lightning.pytorch import Callback, Trainer

from litpost.algorithms.trainer_settings import ranks_of
from litpost.errors import require
from litpost.tracking.media import log_scalars

Reading = dict[str, float]
_FIRST_PAUSE = 0.1


class HardwareMonitor(Callback):
    """One rank of each node takes readings on a thread. After a step, their means and peaks are logged.

    Args:
        every_n_seconds: The time between two readings.
    """

    needs_whole_run = True

    def __init__(self, every_n_seconds: float = 10.0) -> None:
        require(every_n_seconds > 0, f"every_n_seconds must be above 0; got {every_n_seconds}.")
        self.every_n_seconds = every_n_seconds
        self._watching: tuple[Event, SimpleQueue[Reading]] | None = None

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.local_rank == 0:
            self._watching = Event(), SimpleQueue()
            Thread(target=self._watch, args=self._watching, daemon=True).start()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        series = defaultdict(list)
        while self._watching and not self._watching[1].empty():
            for name, value in self._watching[1].get().items():
                series[f"hardware/node{trainer.node_rank}/{name}"].append(value)
        own = {name: (max if "memory" in name else fmean)(values) for name, values in series.items()}
        if values := {
            name: value for share in ranks_of(trainer).gather(own) for name, value in share.items()
        }:
            log_scalars(trainer, values)

    def teardown(self, *_: Any, **__: Any) -> None:
        if self._watching:
            self._watching[0].set()
            self._watching = None

    on_exception = teardown

    def _watch(self, is_over: Event, readings: SimpleQueue[Reading]) -> None:
        try:
            import psutil

            gpus, pause = _gpus(), min(self.every_n_seconds, _FIRST_PAUSE)
            psutil.cpu_percent()  # Each answer is for the time since the last.
            while not is_over.wait(pause):
                memory, pause = psutil.virtual_memory(), self.every_n_seconds
                host = {
                    "memory_gb": (memory.total - memory.available) / 2**30,
                    "cpu_percent": psutil.cpu_percent(),
                }
                readings.put(host | {"memory_total_gb": memory.total / 2**30} | _read(gpus))
        except Exception as error:  # Whatever a driver or a container does, it is no reason to stop.
            warnings.warn(f"HardwareMonitor has stopped, and training goes on: {error}", stacklevel=1)


def _gpus() -> list[Any]:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:  # There is no driver.
        return []
    return [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]


def _read(gpus: list[Any]) -> Reading:
    import pynvml

    reading = {}
    for index, gpu in enumerate(gpus):
        with suppress(pynvml.NVMLError):  # A partitioned GPU reports only some of these.
            reading[f"gpu{index}/memory_gb"] = pynvml.nvmlDeviceGetMemoryInfo(gpu).used / 2**30
            reading[f"gpu{index}/percent"] = pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu
    return reading
