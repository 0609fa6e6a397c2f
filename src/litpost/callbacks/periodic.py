"""The base of callbacks that act now and then."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

from lightning.pytorch import Callback, Trainer

from litpost.algorithms import PostTrainingModule
from litpost.algorithms.trainer_settings import is_last_step
from litpost.callbacks.triggers import Interval
from litpost.checkpoints.run_folder import set_aside
from litpost.errors import require, require_local
from litpost.rollout import Trajectory
from litpost.rollout.records import json_lines


class Periodic(Callback, ABC):
    """Acts on all ranks after the steps that are due, and after the last.

    Args:
        every_n_train_steps: After each multiple of this step.
        every_fraction: Each time this fraction of the run is done.
    """

    kinds: ClassVar[tuple[str, ...]] = ()  # Its folders in `rollouts`.

    def __init__(self, every_n_train_steps: int | None = None, every_fraction: float | None = None) -> None:
        self.interval = Interval(every_n_train_steps, every_fraction)
        self._acted_at: int | None = None

    @abstractmethod
    def act(self, trainer: Trainer, module: Any) -> None: ...

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        alike = [each for each in trainer.callbacks if type(each) is type(self)]  # type: ignore[attr-defined]
        require(len(alike) <= 1, f"A run can have only one {type(self).__name__}.")

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.interval.start(trainer)
        self._acted_at = trainer.global_step or None
        start_rollouts(trainer, self.kinds)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        # The last step's too, or a kill after the last checkpoint would lose it.
        if self.interval.is_due(trainer) or is_last_step(trainer):
            self.act_once(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.act_once(trainer, pl_module)

    def act_once(self, trainer: Trainer, module: PostTrainingModule) -> None:
        if self._acted_at != trainer.global_step:
            self._acted_at = trainer.global_step
            self.act(trainer, module)


def start_rollouts(trainer: Trainer, kinds: Iterable[str]) -> None:
    for kind in kinds:
        require_local(trainer.default_root_dir)
        if _writes(trainer) and not trainer.global_step:
            set_aside(Path(trainer.default_root_dir, "rollouts", kind))


def _writes(trainer: Trainer) -> bool:
    return trainer.is_global_zero and not getattr(trainer, "fast_dev_run", False)


def write_trajectories(trainer: Trainer, kind: str, trajectories: Iterable[Trajectory]) -> None:
    """A file for each step, so that a step which is played again replaces its own."""
    if _writes(trainer):
        path = Path(trainer.default_root_dir, "rollouts", kind, f"step_{trainer.global_step:06}.jsonl")
        path.parent.mkdir(parents=True, exist_ok=True)
        with (staged := path.with_name(f".{path.name}")).open("w", encoding="utf-8") as file:
            file.writelines(json_lines(trajectories, step=trainer.global_step))
        staged.replace(path)
