"""What the command line leaves in a run's folder."""

from pathlib import Path

import yaml
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.cli import SaveConfigCallback

from litpost.algorithms import PostTrainingModule
from litpost.cli.config_files import without_secrets
from litpost.errors import require


def run_folder(trainer: Trainer) -> Path:
    """All ranks must call it."""
    return Path(trainer.log_dir or trainer.default_root_dir)


class SaveConfig(SaveConfigCallback):
    """Saves the resolved config, and keeps a second run out of the first one's folder."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        path = run_folder(trainer) / self.config_filename
        is_taken = trainer.strategy.broadcast(path.with_name("export").exists())
        require(not is_taken, f"{path.parent} holds a finished run. Choose another trainer.default_root_dir.")
        if trainer.is_global_zero:
            path.parent.mkdir(parents=True, exist_ok=True)
            settings = yaml.safe_load(self.parser.dump(self.config, skip_none=False))
            # Where this run resumed from would replace the weights of whatever reuses the config.
            del settings["ckpt_path"]
            path.write_text(yaml.safe_dump(without_secrets(settings), sort_keys=False), encoding="utf-8")


class SaveAtEnd(Callback):
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, PostTrainingModule)
        if getattr(trainer, "fast_dev_run", False):
            return
        folder = run_folder(trainer)
        if pl_module.has_adapter:
            pl_module.export(folder / "adapter", merge=False)
        pl_module.export(folder / "export")
        if trainer.is_global_zero:
            print(
                f"The trained model is in {folder / 'export'}"
                + (f", and its adapter in {folder / 'adapter'}" if pl_module.has_adapter else "")
            )
        if trainer.checkpoint_callbacks:
            trainer.save_checkpoint(folder / "checkpoints" / "final.ckpt")


class LastValidation(Callback):
    """Remembers whether the final weights still need validating."""

    step: int | None = None

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.step = trainer.global_step
