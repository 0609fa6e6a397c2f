"""Opens a run's loggers, and tells them what the run is."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import MLFlowLogger

from litpost.errors import RunStopped
from litpost.tracking.background import Background
from litpost.tracking.loggers import RunLogger
from litpost.tracking.media import log_settings
from litpost.tracking.provenance import code_versions


class OpenLoggers(Callback):
    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        for logger in _ours(trainer):
            logger.root = Path(trainer.default_root_dir)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if not trainer.is_global_zero or not trainer.loggers:
            return
        for logger in trainer.loggers:
            if isinstance(logger, RunLogger):
                logger.open(Path(trainer.default_root_dir), trainer.global_step)
            elif isinstance(logger, MLFlowLogger):
                Background(logger)
        if trainer.enable_autolog_hparams:
            log_settings(trainer, pl_module.hyperparameters() | code_versions())

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        for logger in _ours(trainer):
            logger.was_stopped = isinstance(exception, RunStopped)


def _ours(trainer: Trainer) -> list[RunLogger]:
    return [logger for logger in trainer.loggers if isinstance(logger, RunLogger)]
