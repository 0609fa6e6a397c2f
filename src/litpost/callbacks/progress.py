"""The progress bar."""

import math
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar

from litpost.algorithms.trainer_settings import total_steps


class StepProgress(TQDMProgressBar):
    """One bar for the whole run. Lightning's shows an epoch, even if `max_steps` ends the run far sooner."""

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

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        return dict(trainer.progress_bar_metrics)
