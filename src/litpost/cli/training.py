"""`litpost fit` and `litpost validate`."""

import logging
import sys
import warnings
from argparse import ArgumentError
from datetime import timedelta
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint, ProgressBar
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from litpost.algorithms import DPO, KTO, PostTrainingModule
from litpost.callbacks import StepProgress
from litpost.cli import COMMANDS
from litpost.cli.config_files import check_config_files
from litpost.cli.messages import explain
from litpost.cli.outputs import LastValidation, SaveAtEnd, SaveConfig
from litpost.data import ChatData
from litpost.errors import UsageError, require
from litpost.hardware import default_precision

CHECKPOINT_INTERVAL = timedelta(minutes=15)


def run() -> None:
    sys.path.append(str(Path.cwd()))  # So that a config can name a grader in a file beside it.
    # Lightning's adverts, and a deprecation inside it that no user can act on.
    logging.getLogger(rank_zero.__name__).addFilter(lambda record: "Tip: For" not in str(record.msg))
    warnings.filterwarnings("ignore", ".*treespec, LeafSpec")
    check_config_files(sys.argv[1:])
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
    except UnpicklingError as error:
        raise UsageError("ckpt_path is not a checkpoint of plain tensors, as litpost writes them.") from error


class TrainingCLI(LightningCLI):
    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {name: skipped for name, skipped in LightningCLI.subcommands().items() if name in COMMANDS}

    def parse_arguments(self, parser: Any, args: Any) -> None:
        super().parse_arguments(parser, args)
        seed = self.config[self.config.subcommand].seed_everything
        require(0 <= seed < 2**32, f"seed_everything must be from 0 to {2**32 - 1}; got {seed}.")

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
        callbacks += [self.last_validation, SaveAtEnd()]
        if settings.enable_progress_bar is not False and not _has(callbacks, ProgressBar):
            callbacks.append(StepProgress())
        # Lightning's default saves after an epoch, which many runs never reach.
        if settings.enable_checkpointing is not False and not _has(callbacks, Checkpoint):
            callbacks.append(ModelCheckpoint(train_time_interval=CHECKPOINT_INTERVAL))
        if settings.logger in (None, True):
            kwargs["logger"] = TensorBoardLogger(
                settings.default_root_dir or ".", name="", default_hp_metric=False
            )
        return super().instantiate_trainer(callbacks=callbacks, **kwargs)

    def before_validate(self) -> None:
        compares_with_itself = isinstance(self.model, DPO | KTO) and self.model.is_own_reference
        require(
            not compares_with_itself or self.config.validate.ckpt_path,
            "The actor would be compared with itself, and every reward would be 0. Set model.reference to "
            "the model that it started from, or keep that as the actor and give the run's ckpt_path.",
        )

    def after_fit(self) -> None:
        if "validation" in self.datamodule.sources and self.last_validation.step != self.trainer.global_step:
            self.trainer.validate(self.model, datamodule=self.datamodule)


def _has(callbacks: list[Callback], kind: type[Callback]) -> bool:
    return any(isinstance(each, kind) for each in callbacks)
