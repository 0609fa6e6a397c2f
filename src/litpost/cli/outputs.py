"""What the command line adds to a run: its config, its logs and a last validation."""

from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from litpost.algorithms.trainer_settings import ranks_of, total_steps
from litpost.callbacks import RunCheckpoint
from litpost.callbacks.claims import claim, release
from litpost.checkpoints.run_folder import CONFIG
from litpost.checkpoints.settings import without_secrets
from litpost.errors import require


class RunLogger(TensorBoardLogger):
    """Writes nothing until it is opened. Lightning starts a logger before the folder is chosen or locked."""

    def __init__(self) -> None:
        super().__init__(".", name="", version="", default_hp_metric=False)
        self._is_open = False

    def place(self, folder: Path) -> None:
        self._root_dir = str(folder)

    def open(self, step: int) -> None:
        """TensorBoard then hides what a killed job logged from `step` on."""
        self._is_open, self._kwargs = True, {"purge_step": step}

    @property
    def log_dir(self) -> str:
        return str(Path(self._root_dir, "logs"))

    @property
    def experiment(self) -> Any:
        return super().experiment if self._is_open else None

    def save(self) -> None:
        if self._is_open:
            super().save()


class RunFiles(Callback):
    """Holds the run folder, with or without checkpoints, and writes in it only once training begins."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.folder = claim(trainer)
        can_resume = any(isinstance(each, RunCheckpoint) for each in trainer.checkpoint_callbacks)
        require(
            can_resume or not ranks_of(trainer).on_first(self.folder.checkpoints),
            f"{self.folder.path} holds a run, which cannot continue with enable_checkpointing: false.",
        )
        if isinstance(trainer.logger, RunLogger):
            trainer.logger.place(self.folder.path)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(trainer.logger, RunLogger):
            trainer.logger.open(trainer.global_step)
        if trainer.is_global_zero:
            self.folder.sign()
            del self.config["trainer"]["default_root_dir"]  # It is wherever the file is.
            # Where this run resumed from would replace the weights of whatever reuses the config.
            self.config.pop("ckpt_path")
            staged = self.folder.path / ".config.yaml"
            staged.write_text(yaml.safe_dump(without_secrets(self.config), sort_keys=False), encoding="utf-8")
            staged.replace(self.folder.path / CONFIG)

    def teardown(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        release(trainer)

    on_exception = teardown


class ValidateAtEnd(Callback):
    """Lightning validates after the last step only if that is a step to validate at, or a stop was asked."""

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.should_stop or trainer.global_step >= total_steps(trainer):
            trainer.should_stop, trainer.check_val_every_n_epoch = True, None

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics = sorted(trainer.callback_metrics.items())
        if lines := [f"  {name}: {value:.4g}" for name, value in metrics if name.startswith("val/")]:
            self._summary = "\n".join([f"Validation after step {trainer.global_step}:", *lines])

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (summary := vars(self).pop("_summary", None)) and trainer.is_global_zero:
            print(summary)
