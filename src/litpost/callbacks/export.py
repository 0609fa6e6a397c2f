"""Exports during a run and at its end."""

import math
from pathlib import Path
from threading import Thread
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from litpost.algorithms import PostTrainingModule
from litpost.algorithms.trainer_settings import ranks_of
from litpost.callbacks.triggers import Interval, Mode, Monitor
from litpost.checkpoints.choice import merit
from litpost.errors import UsageError, require, require_local
from litpost.models.card import exported_step
from litpost.models.hub import HubRepository


class ExportModel(Callback):
    """Writes the model for plain Transformers in the run folder, and can upload it.

    Args:
        every_n_train_steps: Export to `exports/step_N` at each multiple of this step.
        every_fraction: The same, each time this fraction of the run is done.
        every_n_minutes: The same, when this long has passed.
        monitor: Export to `exports/best` after a validation that gives the best value yet of this metric.
        mode: Whether low or high is best. Known for losses, rewards, accuracies and margins.
        at_end: Export to `export` when the run ends and, with LoRA, the adapter alone to `adapter`.
        merge: With LoRA, false exports only the adapter.
        hub_repo: Upload each export here: the last to `main`, and others to a branch of their folder's name.
        private: Upload only to a private repository.
    """

    def __init__(
        self,
        every_n_train_steps: int | None = None,
        every_fraction: float | None = None,
        every_n_minutes: float | None = None,
        monitor: str | None = None,
        mode: Mode | None = None,
        at_end: bool = True,
        merge: bool = True,
        hub_repo: str | None = None,
        private: bool = True,
    ) -> None:
        require(monitor or not mode, "mode cannot apply without monitor.")
        require(hub_repo or private, "private cannot apply without hub_repo.")
        self.interval = Interval(every_n_train_steps, every_fraction, every_n_minutes)
        self.metric = Monitor(monitor, mode) if monitor else None
        self.at_end = at_end
        self.merge = merge
        self.repository = HubRepository(hub_repo, private) if hub_repo else None
        self._upload: Thread | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": self._monitored, "best": self._best}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["monitor"] == self._monitored:
            self._best = state_dict["best"]

    @property
    def _monitored(self) -> str | None:
        return f"{self.metric.mode} {self.metric.name}" if self.metric else None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        assert isinstance(pl_module, PostTrainingModule)
        require(
            self.merge or pl_module.has_adapter, "merge: false cannot apply: there is no adapter to export."
        )
        self._module, self._best, self._has_trained = pl_module, -math.inf, False
        self._is_on = stage == "fit" and not getattr(trainer, "fast_dev_run", False)
        if self._is_on:
            require_local(trainer.default_root_dir)
        if self._is_on and self.metric:
            self.metric.require_validation(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        root = Path(trainer.default_root_dir)
        is_taken = ranks_of(trainer).on_first(
            lambda: (root / "export").exists() or (root / "adapter").exists()
        )
        require(
            trainer.global_step or not (is_taken and self._is_on),
            f"{root} holds the export of a finished run. Choose another trainer.default_root_dir.",
        )
        self.interval.start(trainer)
        self._has_trained = True

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if (
            self._is_on
            and self.interval != Interval()
            and trainer.strategy.broadcast(self.interval.is_due(trainer))
        ):
            self._export(trainer, f"exports/step_{trainer.global_step:06}", self.merge)
            self.interval.restart_clock()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_on and self.metric and not trainer.sanity_checking:
            score = merit(trainer.strategy.broadcast(self.metric.read(trainer)), self.metric.mode)
            if score > self._best:
                self._export(trainer, "exports/best", self.merge)
                self._best = score

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_on and self.at_end:
            for name, merge in (("adapter", False), ("export", True)):
                if self.merge if merge else self._module.has_adapter:
                    folder = Path(trainer.default_root_dir, name)
                    # A run can be killed between its last checkpoint and its export.
                    is_stale = trainer.strategy.broadcast(exported_step(folder) != trainer.global_step)
                    if self._has_trained or is_stale:
                        self._export(trainer, name, merge)
                    trainer.print(f"The trained {'model' if merge else 'adapter'} is in {folder}")
        self._finish_upload()

    def _export(self, trainer: Trainer, name: str, merge: bool) -> None:
        self._finish_upload()  # It may be reading this very folder.
        folder = Path(trainer.default_root_dir, name)
        files = self._module.export(folder, merge)
        if self.repository and trainer.is_global_zero and merge == self.merge:
            branch = folder.name if name.startswith("exports/") else "main"
            self._upload = Thread(target=_upload, args=(self.repository, folder, files, branch), daemon=True)
            self._upload.start()

    def _finish_upload(self) -> None:
        if self._upload is not None:
            self._upload.join()
            self._upload = None


def _upload(repository: HubRepository, folder: Path, files: list[str], branch: str) -> None:
    try:
        repository.upload(folder, files, branch)
    except UsageError as error:
        rank_zero_warn(str(error))
    else:
        rank_zero_info(f"Uploaded {folder} to {repository.name}, on the branch {branch}.")
