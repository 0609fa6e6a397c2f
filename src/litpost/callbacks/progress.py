"""The progress bar."""

import math
import sys
import time
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar

from litpost.algorithms.trainer_settings import total_steps

_SECONDS_BETWEEN_LINES = 5


class StepProgress(TQDMProgressBar):
    """One bar for the whole run. Lightning's shows an epoch, even if `max_steps` ends the run far sooner.

    A log file gets lines instead: Slurm holds text back until a line ends.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._writes_lines = (
            trainer.is_global_zero and not sys.stdout.isatty() and "ipykernel" not in sys.modules
        )
        self._last_line = -math.inf
        if self._writes_lines:
            self.disable()

    def on_train_start(self, *_: Any) -> None:
        steps = total_steps(self.trainer)
        self.train_progress_bar = bar = self.init_train_tqdm()
        bar.total = int(steps) if math.isfinite(steps) else None
        bar.n = bar.initial = self.trainer.global_step

    def on_train_epoch_start(self, *_: Any) -> None:
        pass

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if self._should_update(trainer.global_step, self.train_progress_bar.total):
            self.train_progress_bar.n = trainer.global_step
            self.train_progress_bar.set_postfix(self.get_metrics(trainer, pl_module))

        step, steps = trainer.global_step, total_steps(trainer)
        if self._writes_lines and (
            step == steps or time.monotonic() >= self._last_line + _SECONDS_BETWEEN_LINES
        ):
            self._last_line = time.monotonic()
            shown = ", ".join(
                f"{name}={value:.4g}" for name, value in self.get_metrics(trainer, pl_module).items()
            )
            print(f"Step {step}{f'/{steps}' if math.isfinite(steps) else ''}: {shown}", flush=True)

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        return dict(trainer.progress_bar_metrics)
