"""`litpost fit` and `litpost validate`."""

import errno
import logging
import re
import signal
import sys
import warnings
from argparse import ArgumentError
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.strategies import StrategyRegistry
from lightning.pytorch.utilities import rank_zero
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from litpost.algorithms import DPO, KTO, OnlineModule, PostTrainingModule
from litpost.algorithms.trainer_settings import check_strategy
from litpost.callbacks import (
    Evaluate,
    ExportModel,
    HardwareMonitor,
    RolloutLog,
    RunCheckpoint,
    StepProgress,
    TokenCounter,
)
from litpost.checkpoints.files import AtomicCheckpointIO
from litpost.checkpoints.run_folder import is_config_of_a_run
from litpost.checkpoints.settings import NOT_SAVED
from litpost.cli.config_files import check_config_files
from litpost.cli.launchers import fit_to_launcher
from litpost.cli.messages import explain, explained
from litpost.cli.outputs import RunFiles, ValidationSummary
from litpost.cluster.strategies import ShardedStrategy
from litpost.data import ChatData
from litpost.errors import UsageError, require, require_local
from litpost.hardware import default_precision, is_out_of_memory
from litpost.tracking import CSV, TensorBoard


def run(arguments: list[str]) -> None:
    try:
        with plain_errors():
            TrainingCLI(arguments)
    except SIGTERMException:  # With no RunCheckpoint to hear it. Lightning would exit with 0.
        sys.exit(128 + signal.SIGTERM)


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except (ArgumentError, MisconfigurationException, OSError) as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise UsageError(
                "The run's disk is full. Its checkpoints are intact: make room, and run again."
            ) from error
        raise UsageError(explain(error)) from error
    except (RuntimeError, MemoryError) as error:
        if twice := re.match(r"Found more than one stateful callback of type `(\w+)`", str(error)):
            raise UsageError(f"trainer.callbacks has two of {twice[1]}. Join them in one.") from error
        if type(error).__name__ in ("InductorError", "TritonMissing"):
            reason = str(error).partition("\n")[0]
            raise UsageError(f"torch.compile failed ({reason}). Set compile_layers: false.") from error
        if not is_out_of_memory(error):
            raise
        raise UsageError(
            "\n".join([str(error), *getattr(error, "__notes__", ["Memory ran out."])])
        ) from error


class TrainingCLI(LightningCLI):
    def __init__(self, arguments: list[str]) -> None:
        sys.path.append(str(Path.cwd()))  # So that a config can name a grader in a file beside it.
        # Lightning's adverts, and warnings of its that no user can act on.
        logging.getLogger(rank_zero.__name__).addFilter(lambda record: "Tip: For" not in str(record.msg))
        warnings.filterwarnings("ignore", ".*treespec, LeafSpec|The `srun` command is available")
        StrategyRegistry.register("fsdp2", ShardedStrategy, override=True)
        configs = check_config_files(arguments)
        # A run's own config continues the run that it lies in, wherever that has been moved or copied.
        homes = [f"--trainer.default_root_dir={path.parent}" for path in configs if is_config_of_a_run(path)]
        self._arguments = [arguments[0], *homes, *arguments[1:]]
        super().__init__(
            PostTrainingModule,
            ChatData,
            subclass_mode_model=True,
            seed_everything_default=0,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            save_config_callback=None,
            parser_kwargs={"prog": "litpost", "exit_on_error": False},
            trainer_defaults={
                "log_every_n_steps": 1,
                "num_sanity_val_steps": 0,
                "enable_model_summary": False,
            },
        )

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {name: LightningCLI.subcommands()[name] | {"weights_only"} for name in ("fit", "validate")}

    @property
    def settings(self) -> Any:
        return self.config[self.config.subcommand]

    def dumped(self, **options: bool) -> dict[str, Any]:
        return yaml.safe_load(self._parser(self.config.subcommand).dump(self.settings, **options))

    def parse_arguments(self, parser: Any, args: Any) -> None:
        self.config = parser.parse_args(self._arguments)
        seed = self.settings.seed_everything
        require(0 <= seed < 2**32, f"seed_everything must be from 0 to {2**32 - 1}; got {seed}.")
        require_local(self.settings.trainer.default_root_dir)
        if isinstance(strategy := self.settings.trainer.strategy, str) and strategy != "auto":
            require(strategy in StrategyRegistry, f"There is no strategy {strategy!r}.")
            check_strategy(StrategyRegistry[strategy]["strategy"])
        require(
            NOT_SAVED not in str(self.settings),
            f"A key or a token was left out of the saved config. Give it again, in place of {NOT_SAVED}.",
        )

    def _parse_ckpt_path(self) -> None:
        """Lightning would load the whole checkpoint, to let its hyperparameters override the config."""

    def before_instantiate_classes(self) -> None:
        """Fills in the defaults that depend on other settings, so that the saved config shows them."""
        trainer = self.settings.trainer
        if trainer.precision is None:
            trainer.precision = default_precision(str(trainer.accelerator))
        if trainer.max_epochs is None and trainer.max_steps == -1 and trainer.max_time is None:
            trainer.max_epochs = 1
        if isinstance(trainer.val_check_interval, int) and trainer.check_val_every_n_epoch == 1:
            trainer.check_val_every_n_epoch = None
        if trainer.default_root_dir is not None and Path(trainer.default_root_dir) == Path.cwd():
            trainer.default_root_dir = "."  # Which Lightning does not mistake for no folder at all.

    def instantiate_classes(self) -> None:
        with explained():
            super().instantiate_classes()

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        settings = self._get(self.config_init, "trainer")
        callbacks = _listed(settings.callbacks or [])
        is_fit = self.subcommand == "fit" and not settings.fast_dev_run
        can_validate = "validation" in self.datamodule.sources and settings.limit_val_batches != 0
        defaults: list[tuple[Callable[[], Callback], type, bool]] = [
            (StepProgress, ProgressBar, settings.enable_progress_bar is not False),
            (ExportModel, ExportModel, is_fit),
            (RunCheckpoint, RunCheckpoint, is_fit and settings.enable_checkpointing is not False),
            (partial(Evaluate, at_start=False), Evaluate, is_fit and can_validate),
            (TokenCounter, TokenCounter, is_fit),
            (HardwareMonitor, HardwareMonitor, is_logged := is_fit and settings.logger is not False),
            (
                partial(RolloutLog, console=False),
                RolloutLog,
                is_logged and isinstance(self.model, OnlineModule),
            ),
        ]
        for default, kind, is_wanted in defaults:
            if is_wanted and not any(isinstance(each, kind) for each in callbacks):
                callbacks.append(default())
        if is_fit:
            callbacks += [RunFiles(self.dumped(skip_none=False)), ValidationSummary()]
        if is_logged:
            loggers = [TensorBoard()] if settings.logger in (None, True) else _listed(settings.logger)
            # The report reads the CSV, whichever other loggers there are.
            kwargs["logger"] = loggers + ([] if any(isinstance(each, CSV) for each in loggers) else [CSV()])
        elif settings.logger in (None, True):
            kwargs["logger"] = False
        kwargs |= fit_to_launcher(settings.devices, settings.num_nodes)
        return super().instantiate_trainer(callbacks=callbacks, **kwargs)

    def before_validate(self) -> None:
        self.trainer.strategy.checkpoint_io = AtomicCheckpointIO()
        compares_with_itself = isinstance(self.model, DPO | KTO) and self.model.is_own_reference
        require(
            not compares_with_itself or self.settings.ckpt_path,
            "The actor would be compared with itself, and every reward would be 0. Set model.reference to "
            "the model that it started from, or keep that as the actor and give the run's ckpt_path.",
        )


def _listed(given: Any) -> list[Any]:
    return [*given] if isinstance(given, list | tuple) else [given]
