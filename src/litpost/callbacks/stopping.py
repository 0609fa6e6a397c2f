"""Stopping between two steps, on a signal or a file."""

import sys
from pathlib import Path
from typing import NoReturn

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities import rank_zero_info

from litpost.algorithms.trainer_settings import ranks_of
from litpost.cluster import signals, slurm
from litpost.errors import RunStopped

EXIT_FILE = "GRACEFUL_EXIT"


def requests(trainer: Trainer, folder: Path, has_trained: bool) -> set[str]:
    """What has asked this rank to stop. A job that was requeued before its first step would never get on."""
    asked = signals.received - (set() if has_trained else {signals.REQUEUE})
    return asked | ({EXIT_FILE} if trainer.is_global_zero and (folder / EXIT_FILE).exists() else set())


def stop(trainer: Trainer, folder: Path, reasons: set[str], may_requeue: bool) -> NoReturn:
    """All ranks call it, once the run is saved."""
    for logger in trainer.loggers:
        logger.save()
    job = slurm.job_id() if may_requeue and reasons == {signals.REQUEUE} else None
    if trainer.is_global_zero:
        print("\n" if sys.stdout.isatty() else "", end="", flush=True)  # Past the progress bar.
        rank_zero_info(
            f"Stopped by {' and '.join(sorted(reasons))} after step {trainer.global_step}, with nothing lost."
            + ("" if job else f" To continue, run it again with {folder} as trainer.default_root_dir.")
        )
        if EXIT_FILE in reasons:
            (folder / EXIT_FILE).unlink(missing_ok=True)
        if job:
            slurm.requeue(job)
    ranks_of(trainer).leave_together()  # A rank that left sooner could have the others killed.
    # Lightning's launcher kills its own process when one that it started ends with a status.
    environment = getattr(trainer.strategy, "cluster_environment", None)
    is_started_by_lightning = isinstance(environment, LightningEnvironment) and trainer.local_rank > 0
    raise RunStopped(0 if is_started_by_lightning else RunStopped.STATUS)
