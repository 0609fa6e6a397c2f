"""When a callback acts: at an interval, or on a metric."""

import math
import re
import time
from dataclasses import dataclass
from typing import Literal

from lightning.pytorch import Trainer

from litpost.algorithms.trainer_settings import data_of, total_steps
from litpost.errors import UsageError, require, require_choice, require_count

Mode = Literal["min", "max"]
DIRECTIONS = {
    "loss": "min",
    "squared_error": "min",
    "reward": "max",
    "accuracy": "max",
    "margin": "max",
    "success": "max",
    "pass": "max",
}


@dataclass
class Interval:
    """Due when any of the three is. Ranks' clocks differ, so they must agree on the answer."""

    steps: int | None = None
    fraction: float | None = None
    minutes: float | None = None

    def __post_init__(self) -> None:
        if self.steps is not None:
            require_count("every_n_train_steps", self.steps)
        require(
            self.fraction is None or 0 < self.fraction <= 1,
            f"every_fraction must be above 0 and at most 1; got {self.fraction}.",
        )
        require(
            self.minutes is None or self.minutes > 0, f"every_n_minutes must be above 0; got {self.minutes}."
        )

    def start(self, trainer: Trainer) -> None:
        require(
            self.fraction is None or math.isfinite(total_steps(trainer)),
            "every_fraction needs the length of the run: set trainer.max_steps or trainer.max_epochs.",
        )
        self.restart_clock()

    def restart_clock(self) -> None:
        self._started = time.monotonic()

    def is_due(self, trainer: Trainer) -> bool:
        step = trainer.global_step
        if self.fraction:
            span = self.fraction * total_steps(trainer)
            # Rounded first, or a tenth of 30 steps would be 4.
            if int(round(step / span, 6)) > int(round((step - 1) / span, 6)):
                return True
        is_late = self.minutes is not None and time.monotonic() - self._started >= 60 * self.minutes
        return is_late or bool(self.steps and step % self.steps == 0)


class Monitor:
    """A metric, and which way is better. That is known for losses, rewards, accuracies and margins."""

    def __init__(self, name: str, mode: Mode | None) -> None:
        require(
            name.startswith(("train/", "val/")),
            f"monitor takes a name like val/loss or train/reward; got {name!r}.",
        )
        self.name = name
        path = re.sub(r"/stages/[^/]+", "", name).split("/")  # A stage may have any name.
        parts = () if {"failed", "unscored"} & set(path) else (each.partition("_at_")[0] for each in path[1:])
        self.mode: str = mode or next(filter(None, map(DIRECTIONS.get, parts)), "")
        require(self.mode, f"Say whether {name} should be low or high: set mode to min or max.")
        require_choice("mode", self.mode, ("min", "max"))

    def require_validation(self, trainer: Trainer) -> None:
        require(
            "validation" in data_of(trainer).sources and trainer.limit_val_batches,
            f"monitor={self.name} cannot apply: there is no validation data.",
        )

    def is_waiting(self, trainer: Trainer) -> bool:
        """For a stage of a curriculum that is not the one just played."""
        awaits_stage = getattr(trainer.lightning_module, "awaits_stage", lambda name: False)
        return self.name not in trainer.callback_metrics and awaits_stage(self.name)

    def read(self, trainer: Trainer) -> float | None:
        return float(trainer.callback_metrics[self.name]) if self.name in trainer.callback_metrics else None

    def agreed(self, trainer: Trainer) -> float:
        """The first rank's value. All must call it."""
        if (value := trainer.strategy.broadcast(self.read(trainer))) is None:
            for each in trainer.checkpoint_callbacks:  # So that the mistake costs no steps.
                getattr(each, "save_now", lambda _: None)(trainer)
            raise self.missing(trainer)
        return value

    def missing(self, trainer: Trainer) -> UsageError:
        names = ", ".join(
            sorted(each for each in trainer.callback_metrics if each.startswith(("train/", "val/")))
        )
        return UsageError(f"There is no metric {self.name!r} to monitor. There are: {names}.")
