"""What a running job knows of Slurm and asks of it."""

import os
import subprocess

from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn


def job_id() -> str | None:
    """An array's task is named by its index: its own number may be the whole array's."""
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def was_requeued() -> bool:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0


def requeue(job: str) -> None:
    rank_zero_info(f"Requeuing Slurm job {job}.")
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, timeout=120)
    except (OSError, subprocess.SubprocessError) as error:
        rank_zero_warn(f"Job {job} was not requeued: {error} Submit it again to continue.")
