"""As much of a fit's start as can be checked without loading weights or waiting in a queue."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import seed_everything

from litpost.algorithms.trainer_settings import check_accumulation, check_precision
from litpost.checkpoints.settings import hidden_in
from litpost.cli.messages import explained
from litpost.cli.training import TrainingCLI, plain_errors
from litpost.errors import require
from litpost.models.loading import WeightsNeeded, stopping_at_weights


def checked_config(arguments: list[str], check_files: bool) -> dict[str, Any]:
    """What differs from the defaults. Those that depend on the hardware are left for the job to find."""
    with plain_errors():
        cli = UnstartedCLI(["fit", *arguments])
        config = cli.dumped(skip_none=False, skip_default=True)
        require(
            not (hidden := hidden_in(config)),
            f"{', '.join(hidden)} looks like a key or a token, which would be stored in the job's script. "
            "Read it from an environment variable instead: the job inherits those.",
        )
        cli.check(check_files)
    return config


class UnstartedCLI(TrainingCLI):
    """Reads the settings of a fit, and builds only what it is asked for."""

    def _set_seed(self) -> None:
        seed_everything(self.settings.seed_everything, verbose=False)

    def before_instantiate_classes(self) -> None:
        pass

    def instantiate_classes(self) -> None:
        pass

    def _run_subcommand(self, subcommand: str) -> None:
        pass

    def check(self, check_files: bool) -> None:
        trainer = self.settings.trainer
        check_accumulation(trainer.accumulate_grad_batches)
        check_precision(trainer.precision or "32-true")
        path = self.settings.ckpt_path
        require(not (check_files and path) or Path(path).exists(), f"The checkpoint {path} does not exist.")
        require(
            trainer.enable_checkpointing is not False,
            "enable_checkpointing: false cannot apply: a requeued job continues from its checkpoint.",
        )
        require(self.settings.data.train, "There is no train data: set data.train.")
        for section in ("trainer", "data", "model")[: 3 if check_files else 1]:
            with suppress(WeightsNeeded), stopping_at_weights():
                self.built(section)

    def built(self, section: str) -> Any:
        settings = self.settings.clone()
        for other in {"trainer", "data", "model"} - {section}:
            settings.pop(other)
        with explained():
            return self._parser("fit").instantiate_classes(settings, instantiate_groups=section == "data")[
                section
            ]
