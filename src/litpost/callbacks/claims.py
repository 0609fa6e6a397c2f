"""The run folder that a trainer holds, shared by the callbacks that write in it."""

from pathlib import Path
from weakref import WeakKeyDictionary

from lightning.pytorch import Trainer

from litpost.algorithms.trainer_settings import ranks_of
from litpost.checkpoints.run_folder import RunFolder, folder_of_job, next_free
from litpost.cluster import slurm
from litpost.errors import require_local

_held: WeakKeyDictionary[Trainer, RunFolder] = WeakKeyDictionary()


def claim(trainer: Trainer) -> RunFolder:
    """Chooses and locks the folder, and makes it the trainer's root. All ranks must call it."""

    def choose() -> Path:
        job, given = slurm.job_id(), trainer._default_root_dir  # type: ignore[attr-defined]
        require_local(given)
        if given != str(Path.cwd()):  # Which Lightning stores when none is given.
            path = Path(trainer.default_root_dir)
        else:
            path = (folder_of_job(job) if job and slurm.was_requeued() else None) or next_free()
        _held[trainer] = folder = RunFolder(path)
        folder.lock(job)
        return path

    if trainer not in _held:
        try:
            path = ranks_of(trainer).on_first(choose)
        except BaseException:
            release(trainer)
            raise
        _held.setdefault(trainer, RunFolder(path))
        trainer._default_root_dir = str(path)  # type: ignore[attr-defined]
    return _held[trainer]


def release(trainer: Trainer) -> None:
    if folder := _held.pop(trainer, None):
        folder.unlock()
