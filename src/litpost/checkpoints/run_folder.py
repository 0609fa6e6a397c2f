"""A run's folder: choosing it, locking it, and finding its checkpoints."""

import os
import re
import socket
from contextlib import suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from litpost.errors import UsageError, require

RUNS, CONFIG = Path("runs"), "config.yaml"
_LOCK, _OWNER = ".lock", ".owner"
_NUMBERED = re.compile(r"exp_(\d+)")
_CHECKPOINT = re.compile(r"step_(\d+)\.ckpt")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.latest = path / "checkpoints"
        self.best = self.latest / "best"
        self._lock: FileLock | None = None

    def checkpoints(self) -> list[Path]:
        """Newest first. Any of the best can be resumed too."""
        return sorted([*checkpoints_in(self.latest), *checkpoints_in(self.best)], key=step_of, reverse=True)

    def lock(self, job: str | None) -> None:
        """The system frees the lock when this process ends, however it ends."""
        require(not self.path.is_file(), f"The run folder {self.path} is a file.")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / _LOCK, blocking=False, thread_local=False, fallback_to_soft=False)
            lock.acquire()
        except Timeout:
            raise UsageError(
                f"Another job is writing {self.path}{_owner(self.path) and f' ({_owner(self.path)})'}. "
                "Stop it, or choose another trainer.default_root_dir."
            ) from None
        except OSError as error:
            raise UsageError(f"Cannot create and lock the run folder {self.path}: {error}") from error
        self._lock = lock
        self._job = job

    def sign(self) -> None:
        """Says who trains here, to the next job that tries."""
        owner = f"process {os.getpid()} on {socket.gethostname()}" + _job_note(self._job)
        (self.path / _OWNER).write_text(owner, encoding="utf-8")

    def unlock(self) -> None:
        if self._lock is not None:
            with suppress(OSError):
                if [path.name for path in self.path.iterdir()] == [_LOCK]:  # It failed before it began.
                    (self.path / _LOCK).unlink()
                    self.path.rmdir()
            self._lock.release()
            self._lock = None


def next_free(create: bool = True) -> Path:
    """Made at once, so that two jobs cannot choose the same one."""
    taken = [int(match[1]) for path in RUNS.glob("exp_*") if (match := _NUMBERED.fullmatch(path.name))]
    for number in count(max(taken, default=0) + 1):
        path = RUNS / f"exp_{number:03}"
        try:
            if create:
                path.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise UsageError(f"Cannot create the run folder {path}: {error.strerror}.") from error
        break
    return path


def folder_of_job(job: str) -> Path | None:
    """The numbered folder that this Slurm job last trained in."""
    return max((path for path in RUNS.glob("exp_*") if _owner(path).endswith(_job_note(job))), default=None)


def is_config_of_a_run(path: Path) -> bool:
    return path.name == CONFIG and path.with_name(_OWNER).exists()


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"step_{step:06}.ckpt"


def checkpoints_in(folder: Path) -> list[Path]:
    """Newest first."""
    found = (path for path in folder.glob("step_*") if _CHECKPOINT.fullmatch(path.name))
    return sorted(found, key=step_of, reverse=True)


def step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step_"))


def _job_note(job: str | None) -> str:
    return f", Slurm job {job}" if job else ""


def _owner(folder: Path) -> str:
    path = folder / _OWNER
    return path.read_text(encoding="utf-8") if path.exists() else ""


def set_aside(path: Path) -> None:
    """Keeps what an earlier run wrote there, for a run that starts anew in the same folder."""
    if path.exists():
        path.rename(path.with_stem(f"{path.stem}-earlier-{path.stat().st_mtime_ns}"))
