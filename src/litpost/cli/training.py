"""`litpost fit` and `litpost validate`."""

import logging
import sys
import warnings
from argparse import ArgumentError
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from litpost.algorithms import PostTrainingModule
from litpost.callbacks import StepProgress
from litpost.cli import COMMANDS
from litpost.cli.messages import explain
from litpost.cli.outputs import ExportAtEnd, LastValidation, SaveConfig
from litpost.data import ChatData
from litpost.errors import UsageError
from litpost.hardware import default_precision


def run() -> None:
    sys.path.append(str(Path.cwd()))  # So that a config can name a grader in a file beside it.
    # Lightning's adverts, and a deprecation inside it that no user can act on.
    logging.getLogger(rank_zero.__name__).addFilter(lambda record: "Tip: For" not in str(record.msg))
    warnings.filterwarnings("ignore", ".*treespec, LeafSpec")
    try:
        TrainingCLI(
            PostTrainingModule,
            ChatData,
            subclass_mode_model=True,
            seed_everything_default=0,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            save_config_callback=SaveConfig,
            parser_kwargs={"prog": "litpost", "exit_on_error": False},
            trainer_defaults={
                "default_root_dir": "runs",
                "log_every_n_steps": 1,
                "num_sanity_val_steps": 0,
                "enable_model_summary": False,
            },
        )
    except (ArgumentError, MisconfigurationException, OSError) as error:
        raise UsageError(explain(error)) from error


class TrainingCLI(LightningCLI):
    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {name: skipped for name, skipped in LightningCLI.subcommands().items() if name in COMMANDS}

    def before_instantiate_classes(self) -> None:
        """Fills in the defaults that depend on other settings, so that the saved config shows them."""
        trainer = self.config[self.subcommand].trainer
        if trainer.precision is None:
            trainer.precision = default_precision(str(trainer.accelerator))
        if trainer.max_epochs is None and trainer.max_steps == -1 and trainer.max_time is None:
            trainer.max_epochs = 1
        if isinstance(trainer.val_check_interval, int) and trainer.check_val_every_n_epoch == 1:
            trainer.check_val_every_n_epoch = None

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except ValueError as error:
            raise UsageError(explain(error)) from error

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        settings = self._get(self.config_init, "trainer")
        given = settings.callbacks or []
        callbacks: list[Callback] = [*given] if isinstance(given, list) else [given]
        self.last_validation = LastValidation()
        callbacks += [self.last_validation, ExportAtEnd()]
        if settings.enable_progress_bar is not False and not any(
            isinstance(each, ProgressBar) for each in callbacks
        ):
            callbacks.append(StepProgress())
        if settings.logger in (None, True):
            kwargs["logger"] = TensorBoardLogger(
                settings.default_root_dir or ".", name="", default_hp_metric=False
            )
        return super().instantiate_trainer(callbacks=callbacks, **kwargs)

    def after_fit(self) -> None:
        if "validation" in self.datamodule.sources and self.last_validation.step != self.trainer.global_step:
            self.trainer.validate(self.model, datamodule=self.datamodule)
