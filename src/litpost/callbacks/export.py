"""Exports during a run and at its end."""

import math
from pathlib import Path
from threading import Thread
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from litpost.algorithms import PostTrainingModule
from litpost.algorithms.trainer_settings import callbacks_of, is_after_a_step, ranks_of
from litpost.callbacks.triggers import Interval, Mode, Monitor
from litpost.checkpoints.choice import merit
from litpost.errors import UsageError, require, require_local
from litpost.models.card import exported_step
from litpost.models.hub import HubRepository

_BEST, _UNSENT = "exports/best", ".not-uploaded"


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

    needs_whole_run = True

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
            require(
                not callbacks_of(trainer, WeightAveraging),
                "monitor cannot apply with WeightAveraging, which validates other weights than are exported. "
                "Give it to RunCheckpoint, and use litpost export --best.",
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        root = Path(trainer.default_root_dir)

        def look() -> tuple[bool, bool]:
            has_own_checkpoint = any(root.rglob("*.ckpt")) and trainer.global_step > 0
            is_taken = (root / "export").exists() or (root / "adapter").exists()
            return is_taken and not has_own_checkpoint, (root / _BEST).exists()

        is_anothers, has_best = ranks_of(trainer).on_first(look)
        require(
            not (is_anothers and self._is_on),
            f"{root} holds the export of a finished run. Choose another trainer.default_root_dir.",
        )
        self._best = self._best if has_best else -math.inf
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
        if self._is_on and self.metric and is_after_a_step(trainer) and not self.metric.is_waiting(trainer):
            score = merit(self.metric.agreed(trainer), self.metric.mode)
            if score > self._best:
                self._export(trainer, _BEST, self.merge)
                self._best = score

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_on and self.at_end:
            for name, merge in (("adapter", False), ("export", True)):
                if self.merge if merge else self._module.has_adapter:
                    folder = Path(trainer.default_root_dir, name)
                    # A run can be killed after its last checkpoint, and before its export or its upload.
                    is_unsent = self.repository is not None and (folder / _UNSENT).exists()
                    is_stale = trainer.strategy.broadcast(
                        is_unsent or exported_step(folder) != trainer.global_step
                    )
                    if self._has_trained or is_stale:
                        self._export(trainer, name, merge)
                    if trainer.is_global_zero:
                        print(f"The trained {'model' if merge else 'adapter'} is in {folder}")
        self._finish_upload(trainer)

    def _export(self, trainer: Trainer, name: str, merge: bool) -> None:
        self._finish_upload(trainer)  # It may be reading this very folder.
        folder = Path(trainer.default_root_dir, name)
        files = self._module.export(folder, merge)
        if self.repository and trainer.is_global_zero and merge == self.merge:
            branch = folder.name if name.startswith("exports/") else "main"
            (folder / _UNSENT).touch()
            arguments = (self.repository, folder, files, branch)
            self._upload = Thread(target=_upload, name=str(folder), args=arguments, daemon=True)
            self._upload.start()

    def _finish_upload(self, trainer: Trainer) -> None:
        """In short waits, or the other ranks' collective would time out."""
        while self.repository and trainer.strategy.broadcast(self._upload is not None):
            if self._upload is not None:
                self._upload.join(1)
                self._upload = self._upload if self._upload.is_alive() else None

    def on_exception(self, *_: Any) -> None:
        if self._upload is not None and self._upload.is_alive():
            rank_zero_warn(f"The run ended before {self._upload.name} was uploaded.")
        self._upload = None


def _upload(repository: HubRepository, folder: Path, files: list[str], branch: str) -> None:
    try:
        repository.upload(folder, files, branch)
    except UsageError as error:
        rank_zero_warn(str(error))
    else:
        (folder / _UNSENT).unlink()
        rank_zero_info(f"Uploaded {folder} to {repository.name}, on the branch {branch}.")
