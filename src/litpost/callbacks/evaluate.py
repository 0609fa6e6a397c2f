"""Validation before, during and after a run, with any graders or environment."""

import re
from dataclasses import replace
from typing import Any

from lightning.pytorch import Callback, Trainer

from litpost.algorithms import OnlineModule
from litpost.algorithms.trainer_settings import callbacks_of, data_of, is_last_step
from litpost.callbacks.periodic import start_rollouts, write_trajectories
from litpost.callbacks.triggers import DIRECTIONS, Interval
from litpost.data.examples import as_prompt_row
from litpost.environments.factory import EnvironmentSource
from litpost.errors import UsageError, require, require_count
from litpost.graders import Grader
from litpost.graders.interface import GraderFunction
from litpost.graders.panel import DEFAULT_TIMEOUT
from litpost.rollout import Player
from litpost.rollout.scoring import Scoring


class Evaluate(Callback):
    """Validates before the first update, at an interval and after the last, besides when the trainer does.

    With graders, an environment or several samples, each validation also plays its rows, as `val/NAME/`.

    Args:
        every_n_train_steps: After each multiple of this step.
        every_fraction: Each time this fraction of the run is done.
        at_start: Before the first update.
        graders: By default, the algorithm's own.
        grader_weights: The reward is the sum of the scores times these.
        environment: By default the algorithm's own, unless `graders` are given.
        samples: For each row. Above 1, pass@k is logged for the powers of two up to it, and for it.
        temperature: Defaults to 0 for one sample, and to 1 for more.
        max_new_tokens: Defaults to the algorithm's, or to 256.
        max_turns: In `environment`.
        pass_reward: The least reward that passes, where there is no environment's `success`.
        name: Of its metrics.
    """

    needs_whole_run = True

    def __init__(
        self,
        every_n_train_steps: int | None = None,
        every_fraction: float | None = None,
        at_start: bool = True,
        graders: list[Grader | GraderFunction] | None = None,
        grader_weights: list[float] | None = None,
        environment: EnvironmentSource | None = None,
        samples: int = 1,
        temperature: float | None = None,
        max_new_tokens: int | None = None,
        max_turns: int | None = None,
        pass_reward: float = 1.0,
        name: str = "eval",
    ) -> None:
        require_count("samples", samples)
        require(re.fullmatch(r"[\w-]+", name), f"name may hold only letters, digits, _ and -; got {name!r}.")
        require(samples == 1 or temperature != 0, "Greedy samples are all alike: set a temperature above 0.")
        self.interval, self.at_start, self.name = (
            Interval(every_n_train_steps, every_fraction),
            at_start,
            name,
        )
        has_own = graders is not None or environment is not None
        require(
            has_own or (grader_weights, max_turns) == (None, None),
            "grader_weights and max_turns need graders or an environment.",
        )
        self.own_player = (
            Player(graders, grader_weights, environment, max_turns, DEFAULT_TIMEOUT, 1) if has_own else None
        )
        self.plays = has_own or (samples, temperature, max_new_tokens) != (1, None, None)
        require(
            self.plays or (pass_reward, name) == (1, "eval"),
            "pass_reward and name need something to sample for.",
        )
        require(
            name not in {"train", "val", "samples", *DIRECTIONS}, f"The name {name} is taken. Choose another."
        )
        self.samples, self.max_new_tokens, self.pass_reward = samples, max_new_tokens, pass_reward
        self.temperature = float(samples > 1) if temperature is None else temperature

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        data = data_of(trainer)
        require(
            "validation" in data.sources and trainer.limit_val_batches,
            "Evaluate cannot apply: there is no validation data.",
        )
        names = [each.name for each in callbacks_of(trainer, Evaluate) if each.plays]
        require(len(set(names)) == len(names), "Give each Evaluate that samples a name of its own.")
        # Last, to know of a stop that any other callback asks for.
        trainer.callbacks = sorted(trainer.callbacks, key=lambda each: isinstance(each, Evaluate))  # type: ignore[attr-defined]
        if not self.plays:
            return
        require(
            self.own_player or isinstance(pl_module, OnlineModule),
            "Evaluate needs graders or an environment to sample for.",
        )
        require(not pl_module.trains_classifier, "Evaluate cannot sample: a reward model writes no text.")
        self._player = player = self.own_player or pl_module.player.tolerant()
        self._rules = pl_module.generation_rules(self.max_new_tokens, self.temperature)
        chat, room = (
            data.chat_format(pl_module.chat),
            self._rules.room_for_prompt(pl_module.conversation_limit),
        )

        jobs = data.jobs(
            data.sources["validation"], lambda row, chat: player.encode(as_prompt_row(row), chat), chat, room
        )
        long_rows = "error" if data.long_rows == "error" else "skip"
        try:
            self._prompts = data.prepared(
                None, [replace(job, max_length=room, long_rows=long_rows) for job in jobs]
            )
        except UsageError as error:
            limit = self._rules.max_new_tokens
            raise UsageError(f"Evaluate cannot sample, with max_new_tokens={limit}: {error}") from error

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.interval.start(trainer)
        start_rollouts(trainer, [self.name] * self.plays)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        first = next((each for each in callbacks_of(trainer, Evaluate) if each.at_start), None)
        if not trainer.global_step and self is first:
            # Lightning has no call for this: it is what its own loop does after a step.
            trainer.validating = True
            trainer.fit_loop.epoch_loop.val_loop.run()
            trainer.training = True

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        if is_last_step(trainer) or self.interval.is_due(trainer):
            pl_module.request_validation()

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, _: Any, batch: Any, batch_idx: int, *__: Any
    ) -> None:
        """Within validation, where `WeightAveraging` has its weights in place."""
        if batch_idx or not self.plays or trainer.sanity_checking:
            return
        size = data_of(trainer).validation_batch_size
        scoring = Scoring(self.samples, size, self.pass_reward, pl_module.occasion(()))
        self._player.graders.place(trainer.strategy.root_device, pl_module.runners.dtype)
        prompts = self._prompts[: int(trainer.num_val_batches[0]) * size]
        evaluation = scoring.of(self._player, pl_module.agent(self._rules), prompts)
        if not trainer.global_step:  # Later, an outage must not cost the steps before it.
            evaluation.require_some_success()
        if trainer.state.fn == "fit":
            write_trajectories(trainer, self.name, evaluation.trajectories)
        for name, value in evaluation.metrics.items():
            if name != "episodes":
                pl_module.record(f"{self.name}/{name}", value)
