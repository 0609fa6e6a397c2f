"""The script that `sbatch` is given."""

import os
import re
import shlex
import sys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from litpost.errors import UsageError, require, require_count

# Slurm's forms are M, M:S, H:M:S, D-H, D-H:M and D-H:M:S.
_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", re.ASCII)
_DIRECTIVE = re.compile(r"(?:#SBATCH\s+)?(?:--)?([a-z][a-z0-9-]+)(?:[=\s]\s*(.*))?", re.DOTALL)
# Another value for one of these would break the job's ranks, paths or requeuing.
_OURS = ("nodes", "ntasks", "ntasks-per-node", "gpus-per-node", "cpus-per-task", "time", "signal", "chdir")
_BREAKING = ("array", "no-requeue", "open-mode", "wrap")
_DEFAULT_WARNING, _LONGEST_WARNING = 600, 65535


@dataclass(frozen=True)
class Job:
    nodes: int
    tasks_per_node: int
    gpus_per_node: int | None = None
    cpus_per_task: int | None = None
    time: str | None = None
    warning: int | None = None
    partition: str | None = None
    account: str | None = None
    directives: Sequence[str] = ()
    setup: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in ("nodes", "gpus_per_node", "tasks_per_node", "cpus_per_task", "warning"):
            if getattr(self, name) is not None:
                require_count(f"--{name.replace('_', '-')}", getattr(self, name))
        require(
            self.gpus_per_node in (None, self.tasks_per_node),
            "--tasks-per-node cannot differ from --gpus-per-node: each GPU has one task.",
        )

    def script(self, folder: Path, config: str) -> str:
        """It holds the config, so that a later edit changes neither a queued job nor a requeued one."""
        log = str(folder.absolute())
        require("\\" not in log, f"Slurm cannot write a log in {folder}, because its path has a backslash.")
        directives = {
            "job-name": f"litpost-{folder.absolute().name}-{zlib.crc32(os.fsencode(log)):08x}",
            "dependency": "singleton",  # A second job for this folder waits for the first.
            "nodes": self.nodes,
            "ntasks-per-node": self.tasks_per_node,
            "gpus-per-node": self.gpus_per_node,
            "cpus-per-task": self.cpus_per_task,
            "time": self.time,
            "partition": self.partition,
            "account": self.account,
            "chdir": Path.cwd(),
            "output": log.replace("%", "%%") + "/slurm-%j.out",
            "open-mode": "append",
            "signal": f"USR1@{self._warning_seconds()}",
            "requeue": True,
        } | dict(map(_parsed, self.directives))
        # Ranks end one another. srun steps in later, so that the job's status is theirs and not SIGTERM's.
        launch = ["srun", "--kill-on-bad-exit=0", "--wait=60"]
        launch += [f"--cpus-per-task={self.cpus_per_task}"] if self.cpus_per_task else []
        lines = [
            "#!/bin/bash",
            *(_directive(name, value) for name, value in directives.items() if value is not None),
            "",
            "set -e",
            *self.setup,
            "export PYTHONUNBUFFERED=1",
            shlex.join([*launch, sys.executable, "-m", "litpost", "fit", "--config", f"\n{config}"]),
        ]
        return "\n".join(lines) + "\n"

    def _warning_seconds(self) -> int:
        limit = None if self.time is None else seconds_of(self.time)
        warning = self.warning or min(_DEFAULT_WARNING, (limit or 4 * _DEFAULT_WARNING) // 4)
        require(warning <= _LONGEST_WARNING, f"--warning must be at most {_LONGEST_WARNING} seconds.")
        require(
            not limit or warning < limit, f"--warning must be shorter than --time, which is {limit} seconds."
        )
        return warning


def seconds_of(time: str) -> int:
    """0 is Slurm's word for no limit."""
    if not (match := _TIME.fullmatch(time)):
        raise UsageError(f"--time must be minutes, H:MM:SS or D-H:MM:SS; got {time!r}.")
    days, *parts = match.groups()
    numbers = [int(part) for part in parts if part is not None]
    units = (3600, 60, 1) if days is not None or len(numbers) == 3 else (60, 1)
    seconds = 86400 * int(days or 0) + sum(
        number * unit for number, unit in zip(numbers, units, strict=False)
    )
    return -(-seconds // 60) * 60


def _parsed(directive: str) -> tuple[str, str | bool]:
    if not (match := _DIRECTIVE.fullmatch(directive.strip())):
        raise UsageError(f"--directive takes one of sbatch's long options, as in mem=64G; got {directive!r}.")
    name, value = match.groups()
    require(name not in _OURS, f"--directive cannot set {name}, which follows from submit's own options.")
    require(name not in _BREAKING, f"--directive cannot set {name}: the job could not continue its run.")
    return name, True if value is None else value


def _directive(name: str, value: object) -> str:
    """sbatch has quoting rules of its own. No shell reads these lines."""
    if value is True:
        return f"#SBATCH --{name}"
    text = str(value)
    require(text.isprintable() and text, f"The value of {name} must be one line of text; got {text!r}.")
    if not re.fullmatch(r"[\w@%+=:,./-]+", text):
        text = '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
    return f"#SBATCH --{name}={text}"
