"""What the command line leaves in a run's folder."""

from pathlib import Path

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.cli import SaveConfigCallback

from litpost.algorithms import PostTrainingModule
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
            self.parser.save(self.config, path, skip_none=False, overwrite=True, multifile=False)


class ExportAtEnd(Callback):
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, PostTrainingModule)
        folder = run_folder(trainer) / "export"
        if not getattr(trainer, "fast_dev_run", False):
            pl_module.export(folder)
            pl_module.print(f"The trained model is in {folder}")


class LastValidation(Callback):
    """Remembers whether the final weights still need validating."""

    step: int | None = None

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.step = trainer.global_step
