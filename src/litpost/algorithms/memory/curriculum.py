"""Stages, one after another in one fit."""

import math
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, WeightAveraging
from lightning.pytorch.utilities import rank_zero_info

from litpost.algorithms.memory.module import ReactiveModule
from litpost.algorithms.memory.stage import Stage, group_prefix
from litpost.algorithms.memory.stage_callbacks import StageCallbacks
from litpost.algorithms.optimization import WeightGroup, set_rates
from litpost.algorithms.trainer_settings import is_after_a_step
from litpost.checkpoints.run_folder import set_aside
from litpost.data import Batch, ChatData, ChatFormat, Row
from litpost.data.interactions import Conversation
from litpost.data.module import Batches
from litpost.errors import UsageError, require, require_local
from litpost.models.loading import ModelSource

_KEY = "curriculum"
_LIGHTNINGS_EPOCHS = 1000  # What it sets when it is given no limit.
_PER_STAGE = ("reward", "loss", "value_loss", "entropy")


@dataclass
class Place:
    """Where a run is in its curriculum. `best` is the stage's best validation reward."""

    stage: int = 0
    first_step: int = 0
    best: float = -math.inf
    is_cut_short: bool = False
    is_finished: bool = False


class CurriculumModule(ReactiveModule, ABC):
    """To Lightning the whole curriculum is one epoch, which ends sooner if stages stop early.

    Args:
        actor: A reactive model: a folder, a Hub name, or a loaded one.
        stages: The curriculum. Defaults to one stage with `Stage`'s defaults.
    """

    advice_when_finished = "To go on, start a new run from a model in its stages folder."

    def __init__(self, actor: ModelSource, stages: list[Stage] | None = None, **kwargs: Any) -> None:
        self.stages = [Stage()] if stages is None else stages
        is_curriculum = isinstance(self.stages, list | tuple) and all(
            isinstance(each, Stage) for each in self.stages
        )
        require(is_curriculum and self.stages, "stages must be a list of at least one Stage.")
        self.names = [stage.name or f"stage_{number}" for number, stage in enumerate(self.stages, 1)]
        require(len(set(self.names)) == len(self.names), "Two stages have the same name.")
        super().__init__(actor, **kwargs)
        self._watchers = StageCallbacks([stage.watchers for stage in self.stages])
        self.place = Place()
        self.rows: list[dict[str, Batches]] = []

    @abstractmethod
    def conversation(self, stage: int, row: Row, chat: ChatFormat) -> Conversation:
        """One row, as that stage needs it."""

    @abstractmethod
    def peak_rates(self, stage: Stage) -> dict[str, float]:
        """By the prefix of each weight group."""

    @abstractmethod
    def save_stage(self, folder: Path) -> None: ...

    @property
    def stage(self) -> Stage:
        return self.stages[self.place.stage]

    @property
    def stage_step(self) -> int:
        return self.global_step - self.place.first_step

    @property
    def stage_epoch(self) -> int:
        return self.stage_step // len(self.rows[self.place.stage]["train"])

    def stage_batch(self) -> Batch[Conversation]:
        """No two epochs of the run are shuffled alike."""
        batches, earlier = self.rows[self.place.stage]["train"], self.stages[: self.place.stage]
        return batches.batch(sum(each.epochs for each in earlier) * len(batches) + self.stage_step)

    def prepare_rows(self, data: ChatData, splits: list[str]) -> dict[str, int]:
        """Every stage's, before any trains. Validation alone plays the last stage."""
        has_own = any("validation" in stage.sources for stage in self.stages)
        require(
            "validation" in splits or not has_own, "A stage has validation rows, so set data.validation too."
        )
        self.rows = [{} for _ in self.stages]
        for index in range(len(self.stages))[0 if "train" in splits else -1 :]:
            for split in splits:
                source = self.stages[index].sources.get(split) or data.sources[split]
                jobs = data.jobs(source, partial(self.conversation, index), self.chat, self.context_length)
                try:
                    rows = data.prepared(f"{split} of {self.names[index]}", jobs)
                except UsageError as error:
                    raise UsageError(f"In the stage {self.names[index]}: {error}") from error
                is_trained = split == "train"
                size = data.batch_size if is_trained else data.validation_batch_size
                self.rows[index][split] = Batches(rows, size, is_trained and data.shuffle)
        return {
            split: max(len(each.get(split, ())) for each in self.rows)
            if split == "validation"
            else sum(map(self._length, range(len(self.stages))))
            for split in splits
        }

    def _length(self, stage: int) -> int:
        return self.stages[stage].epochs * len(self.rows[stage]["train"])

    # Rates and freezing.

    def _rates(self) -> dict[str, float]:
        """Of the groups that train in this step."""
        unfrozen = {group_prefix(part): rate for part, rate in self.stage.unfrozen(self.stage_epoch).items()}
        peaks = {
            name: rate
            for name, rate in self.peak_rates(self.stage).items()
            if name in unfrozen or name == "critic_"
        }
        share = self.schedule(self.stage_step, self._length(self.place.stage))
        return {
            name: share * (peak if (own := unfrozen.get(name)) is None else own)
            for name, peak in peaks.items()
        }

    def is_waiting(self, group: WeightGroup) -> bool:
        return group.prefix not in self._current_rates

    # Moving through the stages.

    def configure_callbacks(self) -> list[Callback]:
        is_there = self._watchers in self.trainer.callbacks  # type: ignore[attr-defined]
        return super().configure_callbacks() + ([] if is_there else [self._watchers])

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self.place = Place(0 if stage == "fit" else len(self.stages) - 1, self.global_step)
        if stage == "fit":
            require_local(self.trainer.default_root_dir)
            require(
                self.trainer.max_epochs in (None, 1, -1, _LIGHTNINGS_EPOCHS),
                "max_epochs cannot apply: each stage has its own epochs.",
            )
            self.trainer.fit_loop.max_epochs = 1
            self._refuse_what_knows_no_stages()

    def _refuse_what_knows_no_stages(self) -> None:
        trainer = self.trainer
        require(
            not trainer.min_steps and not trainer.min_epochs,
            "min_steps and min_epochs cannot apply to a curriculum.",
        )
        is_whole = trainer.limit_train_batches == 1 and isinstance(trainer.limit_train_batches, float)
        require(
            is_whole or not self._saves, "limit_train_batches cannot apply to a curriculum. Use max_steps."
        )
        for each in (*trainer.callbacks, *self._watchers.all):  # type: ignore[attr-defined]
            require(
                not isinstance(each, EarlyStopping), "EarlyStopping knows nothing of stages. Use StopEarly."
            )
            require(not isinstance(each, WeightAveraging), "WeightAveraging cannot apply to a curriculum.")

    def on_train_start(self) -> None:
        self.trainer.should_stop |= self.place.is_finished
        if not self.global_step and self._saves:
            self.ranks.on_first(partial(set_aside, Path(self.trainer.default_root_dir, "stages")))
        if self.global_step and self._is_over():  # Lightning's own checkpoints come before a stage's end.
            self._end_stage()
        elif not self.global_step:
            self.tell("on_stage_start")
        self._set_rates()

    def _set_rates(self) -> None:
        """For the next step, before any callback looks."""
        if not (self._is_over() or self.place.is_finished):
            self._current_rates = self._rates()
            set_rates(self.trainer.optimizers[0], self.groups, self._current_rates)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        if self.place.stage and not self.stage_step:  # The last stage's values are not this one's.
            self.trainer.callback_metrics.clear()
        super().on_train_batch_start(batch, batch_idx)

    def on_train_batch_end(self, *arguments: Any) -> None:
        is_epoch_done = self.stage_step % len(self.rows[self.place.stage]["train"]) == 0
        is_last = self._is_over() and self.place.stage == len(self.stages) - 1
        self.trainer.should_stop |= is_last
        super().on_train_batch_end(*arguments)
        if is_epoch_done:
            self.tell("on_stage_epoch_end")
        self._set_rates()
        if self.trainer.enable_validation and "validation" in self.rows[self.place.stage]:
            if is_epoch_done or self._is_over():
                self.request_validation()
        elif self._is_over():
            self._end_stage()

    def on_validation_end(self) -> None:
        if is_after_a_step(self.trainer):
            if (reward := float(self.trainer.callback_metrics["val/reward"])) > self.place.best:
                self.place.best = reward
                self._save("best")
            if self._is_over():
                self._end_stage()

    def on_train_end(self) -> None:
        super().on_train_end()
        if self.stage_step and not self.place.is_finished:  # Steps, time or tokens ran out.
            self._save("final")

    def awaits_stage(self, metric: str) -> bool:
        """Whether the metric is one that some stage logs."""
        return any(metric.endswith(f"/stages/{stage}/{name}") for stage in self.names for name in _PER_STAGE)

    def stop_early(self) -> bool:
        was_going = bool(self.stage_step) and not self._is_over()
        self.place.is_cut_short |= was_going
        return was_going

    def _is_over(self) -> bool:
        return not self.place.is_finished and (
            self.place.is_cut_short or self.stage_step >= self._length(self.place.stage)
        )

    def _end_stage(self) -> None:
        self._save("final")
        self.tell("on_stage_end")
        rank_zero_info(f"The stage {self.names[self.place.stage]} ended at step {self.global_step}.")
        if self.place.stage == len(self.stages) - 1:
            self.place.is_finished = self.trainer.should_stop = True
            return
        earlier, self.place = self.peak_rates(self.stage), Place(self.place.stage + 1, self.global_step)
        if self.peak_rates(self.stage) != earlier:
            self.trainer.optimizers[0].state.clear()
        self._set_rates()
        self.tell("on_stage_start")

    def tell(self, hook: str, *arguments: Any) -> None:
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if listener := getattr(callback, hook, None):
                listener(self.trainer, self, *arguments)

    @property
    def _saves(self) -> bool:
        return not getattr(self.trainer, "fast_dev_run", False)

    def _save(self, kind: str) -> None:
        if self._saves:
            self.save_stage(Path(self.trainer.default_root_dir, "stages", self.names[self.place.stage], kind))

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        own = {
            f"stages/{self.names[self.place.stage]}/{name}": means[name]
            for name in _PER_STAGE
            if name in means
        }
        return means | own | {"stage": self.place.stage + 1.0}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[_KEY] = asdict(self.place)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self._trainer is not None and self.trainer.state.fn == "fit":
            self.place = Place(**checkpoint[_KEY])
