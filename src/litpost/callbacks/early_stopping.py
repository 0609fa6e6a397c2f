"""Ending a run that has stopped improving, or is good enough."""

import math
from statistics import fmean
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_info

from litpost.algorithms import OnlineModule
from litpost.algorithms.trainer_settings import data_of, is_after_a_step
from litpost.callbacks.triggers import Interval, Mode, Monitor
from litpost.checkpoints.choice import merit
from litpost.errors import require, require_between, require_count


class StopEarly(Callback):
    """Judges a `val/` metric after each validation, and a `train/` one by its mean over an interval.

    Args:
        monitor: Defaults to the reward, or else the loss: of validation if there is any, or else of training.
        patience: Stop after this many checks with no improvement. Defaults to 3, or to never with a target.
        min_delta: An improvement must be larger than this.
        target: Stop once the metric is at least this good.
        mode: Whether low or high is best. Known for losses, rewards, accuracies and margins.
        every_n_train_steps: The interval of a `train/` metric. Defaults to 10.
        every_fraction: That interval, as a fraction of the run.
    """

    def __init__(
        self,
        monitor: str | None = None,
        patience: int | None = None,
        min_delta: float = 0.0,
        target: float | None = None,
        mode: Mode | None = None,
        every_n_train_steps: int | None = None,
        every_fraction: float | None = None,
    ) -> None:
        require_count("patience", 1 if patience is None else patience)
        require_between(0, math.inf, min_delta=min_delta)
        require(monitor or not mode, "mode cannot apply without monitor.")
        self.given = Monitor(monitor, mode) if monitor else None
        self.patience = patience or (3 if target is None else math.inf)
        self.min_delta, self.target = min_delta, target
        self.has_interval = every_n_train_steps is not None or every_fraction is not None
        self.interval = Interval(every_n_train_steps if self.has_interval else 10, every_fraction)
        self._state: dict[str, Any] = {}

    @property
    def state_key(self) -> str:
        return self._generate_state_key(
            monitor=self.given and self.given.name, has_target=self.target is not None
        )

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = dict(state_dict)

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            split = "val" if "validation" in data_of(trainer).sources else "train"
            self.metric = self.given or Monitor(
                f"{split}/{'reward' if isinstance(pl_module, OnlineModule) else 'loss'}", None
            )
            self._is_validated = self.metric.name.startswith("val/")
            if self._is_validated:
                self.metric.require_validation(trainer)
                require(
                    not self.has_interval,
                    f"An interval cannot apply: {self.metric.name} is judged at each validation.",
                )
            self.on_stage_start()

    def on_stage_start(self, *_: Any) -> None:
        self._state = {"best": -math.inf, "waited": 0, "values": []}

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.interval.start(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if not self._is_validated and not self.metric.is_waiting(trainer):
            values = [
                each for each in (*self._state["values"], self.metric.agreed(trainer)) if not math.isnan(each)
            ]
            self._state["values"] = [] if (is_due := self.interval.is_due(trainer)) else values
            if is_due:
                self._judge(trainer, fmean(values) if values else math.nan)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if is_after_a_step(trainer) and self._is_validated and not self.metric.is_waiting(trainer):
            self._judge(trainer, self.metric.agreed(trainer))

    def _judge(self, trainer: Trainer, value: float) -> None:
        state, score, name = self._state, merit(value, self.metric.mode), self.metric.name
        has_improved = score > state["best"] + self.min_delta
        state.update({"best": score, "waited": 0} if has_improved else {"waited": state["waited"] + 1})
        reason = None
        if self.target is not None and score >= merit(self.target, self.metric.mode) - 1e-6 * abs(
            self.target
        ):
            reason = f"{name} is {value:.4g}, and the target was {self.target:g}"
        elif state["waited"] >= self.patience:
            reason = f"{name} has not improved in {state['waited']} checks"
            state["waited"] = 0  # For a run that is then given more steps.
        if reason and trainer.lightning_module.stop_early():  # type: ignore[operator]
            rank_zero_info(f"Stopping early at step {trainer.global_step}: {reason}.")
