"""What the command line adds to a run: its config, and a summary of its last validation."""

from typing import Any

import yaml
from lightning.pytorch import Callback, LightningModule, Trainer

from litpost.algorithms.trainer_settings import ranks_of
from litpost.callbacks import RunCheckpoint
from litpost.callbacks.claims import claim, release
from litpost.checkpoints.run_folder import CONFIG
from litpost.checkpoints.settings import without_secrets
from litpost.errors import require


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

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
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


class ValidationSummary(Callback):
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics = sorted(trainer.callback_metrics.items())
        metrics = [
            (name, value)
            for name, value in metrics
            if value or not {"failed", "unscored"} & {*name.split("/")}
        ]
        if lines := [f"  {name}: {value:.4g}" for name, value in metrics if name.startswith("val/")]:
            self._summary = "\n".join([f"Validation after step {trainer.global_step}:", *lines])

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (summary := vars(self).pop("_summary", None)) and trainer.is_global_zero:
            print(summary)
