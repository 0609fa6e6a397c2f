"""Checkpoints in a run folder, and the resume from them."""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, Timer, WeightAveraging
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_info

from litpost.algorithms.trainer_settings import callbacks_of, is_after_a_step, ranks_of, total_steps
from litpost.callbacks import stopping
from litpost.callbacks.claims import claim, release
from litpost.callbacks.tokens import TokenCounter
from litpost.callbacks.triggers import Interval, Mode, Monitor
from litpost.checkpoints.choice import STATE_KEY, best_scores, checkpoint_to_resume, ranked
from litpost.checkpoints.files import AtomicCheckpointIO, check_plain, remove_unfinished
from litpost.checkpoints.run_folder import RunFolder, checkpoint_path, checkpoints_in
from litpost.cluster import signals
from litpost.errors import require, require_count


class RunCheckpoint(ModelCheckpoint):
    """Locks the run folder, resumes from it, saves in it, and stops cleanly when asked to.

    It acts between steps, when the last one's validation and logging are done, and at the end.

    Args:
        every_n_train_steps: Save at each multiple of this step.
        every_fraction: Save each time this fraction of the run is done.
        every_n_minutes: Save when this long has passed since the last save.
        keep_last: How many of the latest checkpoints to keep. With two, a damaged one costs little.
        monitor: Also keep the best checkpoints by this metric, such as `val/reward`.
        mode: Whether low or high is best. Known for losses, rewards, accuracies and margins.
        save_top_k: How many of the best to keep. Defaults to 1.
        requeue: In a Slurm job, go back in the queue after stopping on SIGUSR1.
    """

    def __init__(
        self,
        every_n_train_steps: int | None = None,
        every_fraction: float | None = None,
        every_n_minutes: float | None = 15.0,
        keep_last: int = 2,
        monitor: str | None = None,
        mode: Mode | None = None,
        save_top_k: int | None = None,
        requeue: bool = True,
    ) -> None:
        require_count("keep_last", keep_last)
        require_count("save_top_k", 1 if save_top_k is None else save_top_k)
        require(
            monitor or (mode, save_top_k) == (None, None), "mode and save_top_k cannot apply without monitor."
        )
        self.interval = Interval(every_n_train_steps, every_fraction, every_n_minutes)
        self.metric = Monitor(monitor, mode) if monitor else None
        super().__init__(
            monitor=monitor, mode=self.metric.mode if self.metric else "min", save_top_k=save_top_k or 1
        )
        self.keep_last = keep_last
        self.requeue = requeue
        self._cleanup: ExitStack | None = None
        self._state: dict[str, Any] = {}

    @property
    def state_key(self) -> str:
        return STATE_KEY

    def state_dict(self) -> dict[str, Any]:
        return self._state | {"monitor": self.monitor, "mode": self.mode}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state["ended_within"] = state_dict.get("ended_within")

    # Starting and resuming.

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require(
            type(trainer.strategy.checkpoint_io) in (TorchCheckpointIO, AtomicCheckpointIO),
            f"{type(trainer.strategy.checkpoint_io).__name__} cannot apply: RunCheckpoint has its own.",
        )
        trainer.strategy.checkpoint_io = AtomicCheckpointIO()
        if stage != "fit" or getattr(trainer, "fast_dev_run", False):
            return
        self._cleanup = cleanup = ExitStack()
        cleanup.callback(signals.stop_listening)
        signals.listen(signals.REQUEUE)
        cleanup.callback(release, trainer)
        self.folder = claim(trainer)
        self.dirpath = str(self.folder.latest)
        self._state = {"origin": None, "ended_within": None, "score": None}
        self._saved_step, self._is_validated = 0, False
        if self.metric and self.metric.name.startswith("val/"):
            self.metric.require_validation(trainer)
        # First, so that no other callback has begun the next step when this one saves.
        trainer.callbacks = [self, *(each for each in trainer.callbacks if each is not self)]  # type: ignore[attr-defined]
        # Lightning has no hook for either: choosing the checkpoint, or keeping its handlers out.
        restore = trainer._checkpoint_connector._restore_modules_and_callbacks
        for owner, name, replacement in (
            (
                trainer._checkpoint_connector,
                restore.__name__,
                lambda path, *_: restore(self._choose(trainer, path)),
            ),
            (trainer._signal_connector, "register_signal_handlers", lambda: None),
        ):
            setattr(owner, name, replacement)
            cleanup.callback(delattr, owner, name)

    def _choose(self, trainer: Trainer, given: str | Path | None) -> Path | None:
        path, self._state["origin"], self._damaged = checkpoint_to_resume(
            self.folder, given, ranks_of(trainer)
        )
        self.last_model_path = str(path or "")
        self._note_best(ranks_of(trainer).on_first(lambda: best_scores(self.folder, self.monitor, self.mode)))
        return path

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._saved_step = checkpoint["global_step"]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._cleanup is None:
            return
        step, length, ended_within = self._saved_step, _run_length(trainer), self._state["ended_within"]
        require(
            step or not (trainer.global_step or getattr(pl_module, "is_mid_run", False)),
            f"The module was part-way through a fit, and {self.folder.path} has no checkpoint of that. "
            "Build the module and the trainer again.",
        )
        has_ended = ended_within and all(now <= then for now, then in zip(length, ended_within, strict=False))
        require(
            ended_within or step <= length[0],
            f"The unfinished run in {self.folder.path} is at step {step}, past the {length[0]} given.",
        )
        if step and (step >= length[0] or has_ended):
            trainer.should_stop = True
            # It would have at the end, which is now skipped.
            for averaging in callbacks_of(trainer, WeightAveraging):
                averaging.on_train_end(trainer, pl_module)
            limits = zip(("time", "tokens"), length[1:], strict=True)
            more = " or ".join(["steps", *(name for name, limit in limits if limit < math.inf)])
            how = "stopped early" if has_ended and step < ended_within[0] else "finished"
            is_at_its_end = getattr(getattr(pl_module, "place", None), "is_finished", False)
            advice = pl_module.advice_when_finished if is_at_its_end else f"Give it more {more} to go on."
            rank_zero_info(f"The run in {self.folder.path} {how} at step {step}. {advice}")
        else:
            rank_zero_info(
                f"{f'Continuing after step {step}' if step else 'Starting a run'} in {self.folder.path}"
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._cleanup is None:
            return
        signals.listen(*signals.ALL)
        self.interval.start(trainer)
        self._first_step, self._state["ended_within"] = trainer.global_step, None
        # Now, and not at the first save.
        savers = [*trainer.callbacks, *trainer.optimizers]  # type: ignore[attr-defined]
        check_plain([dict(pl_module.hparams), *(each.state_dict() for each in savers)])
        if trainer.is_global_zero:
            self.folder.sign()
            remove_unfinished(self.folder.latest)
            for path in self._damaged:
                path.replace(path.with_name(f"{path.name}.damaged-{int(path.stat().st_mtime)}"))

    # Saving and stopping.

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if self._cleanup is None:
            return
        has_trained = trainer.global_step > self._first_step
        asked = stopping.requests(trainer, self.folder.path, has_trained)
        answers = ranks_of(trainer).gather((asked, has_trained and self.interval.is_due(trainer)))
        reasons = set().union(*(each for each, _ in answers))
        if has_trained:
            self._save(trainer, latest=bool(reasons) or answers[0][1])
        if reasons:
            stopping.stop(trainer, self.folder.path, reasons, self.requeue)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_validated = is_after_a_step(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._cleanup is not None and trainer.global_step > self._first_step:
            self._state["ended_within"] = _run_length(trainer)
            self._save(trainer, latest=True)
            if trainer.is_global_zero:  # Or it would stop the next, longer run.
                (self.folder.path / stopping.EXIT_FILE).unlink(missing_ok=True)

    def save_now(self, trainer: Trainer) -> None:
        """After a step. All ranks must call it."""
        if self._cleanup is not None and trainer.global_step > self._first_step:
            self._save(trainer, latest=True)

    def _save(self, trainer: Trainer, latest: bool) -> None:
        """The best first: a resume from the latest would not judge this step again."""
        is_judged = self.metric and (self._is_validated if self.metric.name.startswith("val/") else latest)
        is_judged = is_judged and not (self.metric and self.metric.is_waiting(trainer))
        score = trainer.strategy.broadcast(self.metric.read(trainer)) if self.metric and is_judged else None
        self._is_validated = False
        if score is not None:
            self._keep_if_best(trainer, score)
        if latest:
            self.last_model_path = str(checkpoint_path(self.folder.latest, trainer.global_step))
            self._note_best(self._scores)
            earlier = [
                each for each in checkpoints_in(self.folder.latest) if str(each) != self.last_model_path
            ]
            self._write(trainer, self.last_model_path, earlier[self.keep_last - 1 :])
            self.interval.restart_clock()
        if is_judged and score is None:
            raise self.metric.missing(trainer)  # type: ignore[union-attr]

    def _keep_if_best(self, trainer: Trainer, score: float) -> None:
        path = checkpoint_path(self.folder.best, trainer.global_step)
        scores = self._scores | {path: score}
        order = ranked(scores, self.mode)
        if path in order[: self.save_top_k]:
            self._state["score"] = score
            self._note_best({each: scores[each] for each in order[: self.save_top_k]})
            self._write(trainer, str(path), order[self.save_top_k :])
            self._state["score"] = None

    def _write(self, trainer: Trainer, path: str, outdated: list[Path]) -> None:
        """Nothing is deleted until what replaces it is on disk."""
        self._save_checkpoint(trainer, path)
        for each in outdated:
            trainer.strategy.remove_checkpoint(each)

    def _note_best(self, scores: dict[Path, float]) -> None:
        """In the attributes that loggers and `ckpt_path="best"` read."""
        self._scores, order = scores, ranked(scores, self.mode)
        self.best_k_models = {str(path): torch.tensor(score) for path, score in scores.items()}
        self.best_model_path = str(order[0]) if order else self.last_model_path
        self.best_model_score = self.best_k_models.get(self.best_model_path)

    def _find_last_checkpoints(self, trainer: Trainer) -> set[str]:
        return set(map(str, RunFolder(Path(trainer.default_root_dir)).checkpoints()[:1]))

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        """Lightning's own save points come before the step's validation, which a resume would then skip."""

    on_train_epoch_end = on_train_batch_end

    def teardown(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._cleanup is not None:
            self._cleanup.close()
            self._cleanup = None

    on_exception = teardown


def _run_length(trainer: Trainer) -> list[float]:
    """The most steps, seconds and tokens that the run may take."""
    durations = [each._duration for each in callbacks_of(trainer, Timer)]
    budgets = [each.budget for each in callbacks_of(trainer, TokenCounter)]
    return [
        total_steps(trainer),
        *(min(filter(None, each), default=math.inf) for each in (durations, budgets)),
    ]
