"""What a module tells of itself: its metrics, its time and its settings, and when it validates."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from lightning.fabric.utilities.seed import _collect_rng_states, _set_rng_states
from lightning.pytorch import Callback

from litpost.algorithms.metrics import Means, Values
from litpost.algorithms.phases import Clock, MemoryAdvice
from litpost.algorithms.resumable import ResumableModule
from litpost.algorithms.trainer_settings import data_of, grader_state, total_steps
from litpost.checkpoints.settings import Settings, readable
from litpost.data import Batch
from litpost.models.loading import ModelSource
from litpost.rollout import Occasion
from litpost.seeding import Seed
from litpost.tracking.diagnosis import Diagnosis
from litpost.tracking.media import log_scalars, note_scalars
from litpost.tracking.opening import OpenLoggers

# The settings under which Lightning validates after every step.
_EVERY_STEP = {"val_check_batch": 1, "check_val_every_n_epoch": None, "_val_check_time_interval": None}


class WatchedModule(ResumableModule):
    """Records and logs.

    Attributes:
        step_metrics: The last step's, without `train/` in their names.
        token_counts: The last step's prompt, generated and trained tokens, over all ranks.
    """

    def __init__(self, actor: ModelSource, **kwargs: Any) -> None:
        super().__init__(actor, **kwargs)
        self.clock = Clock()
        self.token_counts: Counter[str] = Counter()
        self.step_metrics: dict[str, float] = {}
        self._unlogged: dict[str, float] = {}
        self._is_filling = False
        self._means = {"train": Means(), "val": Means()}
        self._own_schedule: dict[str, Any] = {}

    def record(self, name: str, values: Values) -> None:
        """Add to the mean that is logged as `train/name` or `val/name`, over all packs and ranks."""
        if not self._is_filling:
            self._means["train" if self.trainer.training else "val"].add(name, values)

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        """What is logged, from the means that a step or a validation recorded."""
        return means

    def stop_early(self) -> bool:
        """Ends the run after this step, or a curriculum's stage. False if it was ending anyway."""
        was_going, self.trainer.should_stop = not self.trainer.should_stop, True
        return was_going

    def occasion(self, seed: Seed) -> Occasion:
        """What graders are told of the run, and where their metrics and the time of a rollout go."""

        def log_metric(name: str, value: float) -> None:
            self.record(f"graders/{name}", value)

        return Occasion(seed, self.ranks, grader_state(self.trainer), log_metric, self.clock.timing)

    def hyperparameters(self) -> Settings:
        """For loggers: flat, and with no credential."""
        run = {
            "steps": total_steps(self.trainer),
            "ranks": self.ranks.count,
            "micro_batch_tokens": self.pack_tokens,
        }
        models = {name: each for name, each in self._models.items() if not name.startswith("the ")}
        data = data_of(self.trainer)
        rows = {f"data.{split}": source.name for split, source in data.sources.items()}
        rows |= {f"data.{name}.digest": each[:8] for name, each in data.digests.items()}
        return readable(models | {"base": self.base} | self.settings | rows | run)

    def configure_callbacks(self) -> list[Callback]:
        present = {type(each) for each in self.trainer.callbacks}  # type: ignore[attr-defined]
        wanted = (OpenLoggers, Diagnosis, MemoryAdvice)
        return [*super().configure_callbacks(), *(kind() for kind in wanted if kind not in present)]

    def on_fit_start(self) -> None:
        self._means["train"] = Means()

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        self._restore_schedule()
        self.clock.start(self.device)
        self.token_counts, self._unlogged = Counter(), {}

    def log_step(self) -> None:
        self.clock.switch("planning")
        for phase, seconds in (phases := self.clock.seconds()).items():
            self.record(f"seconds/{phase}", seconds)
        self.record("seconds/step", sum(phases.values()))
        self.step_metrics = metrics = self.summarise(self._means["train"].collect(self.ranks))
        tokens = self.token_counts["generated"] or self.token_counts.total()
        metrics["tokens_per_second"] = tokens / metrics["seconds/step"]
        self.log_with_step({f"train/{name}": value for name, value in metrics.items()})
        # Puts a user's own `self.log` at the steps that are done, where ours are.
        done = self.global_step + 1.0
        self.log_dict({"step": done, "epoch": done / self.trainer.num_training_batches}, batch_size=1)
        headline = "reward" if "reward" in metrics else "loss"
        shown = {headline: metrics[headline], "tokens/s": metrics["tokens_per_second"]}
        self.log_dict(shown, prog_bar=True, logger=False, batch_size=1)

    def log_with_step(self, values: Mapping[str, float]) -> None:
        """In place of `self.log`, whose cost grows with the square of the number of metrics."""
        note_scalars(self.trainer, values)
        self._unlogged |= values

    def on_train_batch_end(self, *_: Any) -> None:
        if self.global_step % (self.trainer.log_every_n_steps or math.inf) == 0:  # type: ignore[attr-defined]
            self._send()

    def on_train_end(self) -> None:
        self._send()  # The last step is always logged.

    def _send(self) -> None:
        if self._unlogged:
            log_scalars(self.trainer, self._unlogged)
        self._unlogged = {}

    def on_fit_end(self) -> None:
        self._restore_schedule()

    def request_validation(self) -> None:
        """After this step, whatever the trainer's own schedule is."""
        self._own_schedule = self._own_schedule or {name: getattr(self.trainer, name) for name in _EVERY_STEP}
        vars(self.trainer).update(_EVERY_STEP)

    def _restore_schedule(self) -> None:
        vars(self.trainer).update(self._own_schedule)
        self._own_schedule = {}

    def on_validation_epoch_start(self) -> None:
        # Whatever graders draw from the global generators, training's draws stay as they were.
        self._random_states = _collect_rng_states()
        self.clock.start(self.device)
        self._means["val"] = Means()

    def on_validation_epoch_end(self) -> None:
        _set_rng_states(self._random_states)
        metrics = self.summarise(self._means["val"].collect(self.ranks))
        if self.trainer.state.fn == "fit":
            self.log("step", float(self.global_step), batch_size=1, sync_dist=True)
        for name, value in metrics.items():
            self.log(f"val/{name}", value, prog_bar=name in ("loss", "reward"), batch_size=1, sync_dist=True)
