"""Runs contenders, each in a process of its own, and keeps what they measured."""

import json
import os
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.limit import Limit
from benchmarks.workload import Workload

_ONE_THREAD = {"OMP_NUM_THREADS": "1"}
_KEEP_MEMORY = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=0xffffffffff:glibc.malloc.hugetlb=1"


class ContenderError(Exception):
    pass


@dataclass(frozen=True)
class Contender:
    module: str
    ranks: int = 1
    environment: dict[str, str] = field(default_factory=dict)
    compile_layers: bool = False


CONTENDERS = {
    "litpost": Contender("litpost"),
    "litpost_cli": Contender("litpost_cli"),
    "compiled": Contender("litpost", compile_layers=True),
    "one_thread": Contender("litpost", 1, _ONE_THREAD),
    "two_ranks": Contender("litpost", 2, _ONE_THREAD),
    "trl": Contender("trl"),
    "trl_with_our_allocator": Contender("trl", 1, {"GLIBC_TUNABLES": _KEEP_MEMORY}),
    "plain": Contender("plain"),
    "plain_with_our_allocator": Contender("plain", 1, {"GLIBC_TUNABLES": _KEEP_MEMORY}),
}


@dataclass
class Record:
    """One contender's timed steps on one task, over all rounds."""

    contender: str
    workload: Workload
    steps: list[tuple[int, list[int], float]] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    update_rates: list[float] = field(default_factory=list)
    startups: list[float] = field(default_factory=list)
    first_steps: list[float] = field(default_factory=list)
    peak_bytes: int = 0

    def run(self) -> None:
        launched, result = time.time(), self._launch()
        ends = result["ends"]
        for step in range(1, len(ends)):
            completions = result["completions"][step] if result["completions"] else []
            tokens = sum(completions) or sum(len(ids) for ids, _ in self.workload.encoded[step])
            self.steps.append((step, completions, ends[step] - ends[step - 1]))
            self.rates.append(tokens / (ends[step] - ends[step - 1]))
            if completions and self.workload.task not in ("sampling", "episodes"):
                self.update_rates.append(tokens / (ends[step] - result["sampled"][step]))
        self.startups.append(result["started"] - launched)
        self.first_steps.append(ends[0] - launched)
        self.peak_bytes = max(self.peak_bytes, result["peak_bytes"])

    def _launch(self) -> dict:
        contender = CONTENDERS[self.contender]
        devices = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(contender.ranks)))}
        with TemporaryDirectory() as folder:
            given, returned = Path(folder, "workload.json"), Path(folder, "result.json")
            workload = replace(self.workload, ranks=contender.ranks, compile_layers=contender.compile_layers)
            given.write_text(json.dumps(asdict(workload)))
            process = subprocess.run(
                [sys.executable, "-m", "benchmarks.contenders", contender.module, given, returned],
                env=devices | os.environ | contender.environment | {"HF_HUB_DISABLE_TELEMETRY": "1"},
                capture_output=True,
                text=True,
            )
            if process.returncode:
                raise ContenderError(f"{self.contender} failed on {self.workload.task}:\n{process.stderr}")
            sys.stderr.writelines(each for each in process.stderr.splitlines(True) if "slower" in each)
            return json.loads(returned.read_text())

    def summary(self, limit: Limit) -> dict:
        least = [(limit.seconds(self.workload, *work), seconds) for *work, seconds in self.steps]
        shares = [each / seconds for each, seconds in least if each and self.contender != "two_ranks"]
        return {
            "task": self.workload.task,
            "contender": self.contender,
            "rates": [round(each, 1) for each in self.rates],
            "update_rates": [round(each, 1) for each in self.update_rates],
            "of_the_limit": round(median(shares), 3) if shares else None,
            "peak_gb": round(self.peak_bytes / 1e9, 2),
            "start_up_seconds": round(median(self.startups), 1),
            "first_step_seconds": round(median(self.first_steps), 1),
        }
