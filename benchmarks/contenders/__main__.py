"""Runs one contender on one workload, in a process of its own."""

import json
import os
import sys
from importlib import import_module
from pathlib import Path

import torch

from benchmarks.workload import Stopwatch, Workload


def main(contender: str, workload_file: str, result_file: str) -> None:
    workload = Workload(**json.loads(Path(workload_file).read_text()))
    stopwatch = Stopwatch()
    getattr(import_module(f"benchmarks.contenders.with_{contender}"), workload.task)(workload, stopwatch)
    if workload.device == "cuda":
        peak = torch.cuda.max_memory_allocated()
    else:  # Not `getrusage`, which counts the parent's peak.
        peak = 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    if not int(os.environ.get("LOCAL_RANK", "0")):
        Path(result_file).write_text(json.dumps(vars(stopwatch) | {"peak_bytes": peak}))


main(*sys.argv[1:])
