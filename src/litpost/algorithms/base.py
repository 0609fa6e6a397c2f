"""The training step, written once for every algorithm."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.optim import Optimizer

from litpost.algorithms.actor import ActorModule
from litpost.algorithms.metrics import Means
from litpost.algorithms.optimization import OptimizerFactory, build_optimizer, clip_gradients, reaching_all
from litpost.algorithms.trainer_settings import total_steps
from litpost.data import Batch, ChatFormat, Pack, Row, Update
from litpost.errors import require
from litpost.models.loading import ModelSource
from litpost.objectives import Cosine, Schedule, Term, Unit


class PostTrainingModule(ActorModule, ABC):
    """An algorithm says how a row is encoded and what a pack's loss is. This class does the rest.

    Args:
        actor: The model to train: a Hub name, a folder, or a loaded Transformers model.
        lr: The peak learning rate.
        schedule: How the rate changes. Defaults to a warm-up over a tenth of the run, then a cosine.
        weight_decay: For the default optimizer. Biases and norms are not decayed.
        optimizer: Any optimizer in place of fused AdamW. It is called with the parameters and `lr`.
        skip_nonfinite_gradients: Skip an update whose gradients are not finite, instead of stopping.
    """

    def __init__(
        self,
        actor: ModelSource,
        lr: float = 1e-6,
        schedule: Schedule | None = None,
        weight_decay: float = 0.0,
        optimizer: OptimizerFactory | None = None,
        skip_nonfinite_gradients: bool = False,
        **kwargs: Any,
    ) -> None:
        require(0 <= lr < math.inf, f"lr must be a number of at least 0; got {lr}.")
        require(weight_decay >= 0, f"weight_decay must not be negative; got {weight_decay}.")
        require(
            not (optimizer and weight_decay), "weight_decay cannot apply to your optimizer: set it there."
        )
        super().__init__(actor, **kwargs)
        self.lr = lr
        self.schedule = schedule or Cosine()
        self.weight_decay = weight_decay
        self.optimizer_factory = optimizer
        self.skip_nonfinite_gradients = skip_nonfinite_gradients
        self.step_tokens = 0
        self._means = {"train": Means(), "val": Means()}
        self._updates: list[Update] = []

    # What an algorithm provides.

    @abstractmethod
    def encode(self, row: Row, chat: ChatFormat) -> Any:
        """Tokenise one row, before training. Raise `RowError` if it cannot be used."""

    @abstractmethod
    def loss(self, pack: Pack) -> Sequence[Term]:
        """The loss terms of one pack, as sums."""

    def plan(self, batch: Batch) -> list[Update]:
        """The optimizer updates of one step, as many on every rank. Sets `step_tokens` for the throughput."""
        self.step_tokens = sum(len(each.ids) for example in batch.examples for each in example.sequences)
        return [self.planner.update(batch.examples)]

    def evaluate(self, batch: Batch) -> None:
        """Record the metrics of one validation batch. By default, whatever `loss` records, and the loss."""
        update = self.planner.update(batch.examples)
        for unit, count in update.counts.items():
            self._validation_counts[unit] += count
        for pack in update.packs:
            for term in self.loss(pack):
                self._validation_totals[term.unit] += float(term.total)

    def record(self, name: str, values: Tensor | float | list[float]) -> None:
        """Add to the mean that is logged as `train/name` or `val/name`, over all packs and ranks."""
        self._means["train" if self.trainer.training else "val"].add(name, values)

    # The step. Lightning counts one optimizer step for each batch, however many updates it holds.

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        self._step_started = time.perf_counter()
        self.zero_grad()
        self.policy.weights_changed()
        with torch.no_grad():
            self._updates = self.plan(batch)

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        self.record("lr", float(optimizer.param_groups[0]["lr"]))
        while self._updates:
            optimizer.step(closure=optimizer_closure)  # Calls `training_step`, then the last backward.
            self.policy.weights_changed()
            del self._updates[0]
        metrics = self._means["train"].collect(self.ranks)
        metrics["tokens_per_second"] = self.step_tokens / (time.perf_counter() - self._step_started)
        self.log_dict({f"train/{name}": value for name, value in metrics.items()}, batch_size=1)
        headline = "reward" if "reward" in metrics else "loss"
        shown = {headline: metrics[headline], "tokens/s": metrics["tokens_per_second"]}
        self.log_dict(shown, prog_bar=True, logger=False, batch_size=1)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """All of one update but its last backward pass, which is the only one that DDP reduces."""
        self.zero_grad()
        update = self._updates[0]
        earlier = torch.zeros((), device=self.device)
        for pack in update.packs[:-1]:
            loss = self._normalised_loss(pack, update)
            self.trainer.strategy.backward(loss, self.trainer.optimizers[0])
            earlier += loss.detach()
        last = self._normalised_loss(update.packs[-1], update) if update.packs else 0
        loss = reaching_all(earlier + last, self._trainable_weights())
        self.record("loss", loss)
        return loss

    def _normalised_loss(self, pack: Pack, update: Update) -> Tensor:
        """The one place where losses are divided. DDP averages over ranks, so that is undone here."""
        terms = [term.total * (self.ranks.count / update.counts[term.unit]) for term in self.loss(pack)]
        return torch.stack(terms).sum()

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        with torch.autocast(self.device.type, enabled=False):
            loss.backward(*args, **kwargs)

    def optimizer_zero_grad(self, *args: Any) -> None:
        """Lightning calls this after `training_step`, when it would erase the earlier packs' gradients."""

    def configure_gradient_clipping(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        norm = clip_gradients(self.trainer, optimizer)
        is_finite = math.isfinite(norm)
        if is_finite:
            self.record("grad_norm", norm)
        if getattr(self.trainer.precision_plugin, "scaler", None) is not None:
            self.record("skipped_updates", float(not is_finite))  # The scaler skips them itself.
        elif self.skip_nonfinite_gradients:
            self.record("skipped_updates", float(not is_finite))
            if not is_finite:
                rank_zero_warn(f"Skipped an update in step {self.global_step}: its gradients are not finite.")
                self.zero_grad()
        else:
            require(
                is_finite,
                f"The gradients in step {self.global_step} are not finite, so the update was not applied. "
                "Lower lr, or set skip_nonfinite_gradients: true.",
            )

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = build_optimizer(
            self._trainable_weights(), self.lr, self.weight_decay, self.optimizer_factory
        )
        steps = total_steps(self.trainer)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: self.schedule(step, steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def _trainable_weights(self) -> list[torch.nn.Parameter]:
        return [weight for weight in self.parameters() if weight.requires_grad]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._trainer is not None and self.trainer.state.fn == "fit" and checkpoint.get("lr_schedulers"):
            saved = checkpoint["lr_schedulers"][0]["base_lrs"][0]
            require(saved == self.lr, f"lr={self.lr} cannot apply: the checkpoint continues with lr={saved}.")

    def on_fit_start(self) -> None:
        self._means["train"] = Means()
        self.train()  # Only to spare the user Lightning's warning: the working copy has its own mode.

    def on_fit_end(self) -> None:
        self.zero_grad()
        self.eval()

    # Validation. Every rank sees every batch and computes its share, so each row counts once.

    def on_validation_epoch_start(self) -> None:
        self.policy.weights_changed()
        self._means["val"] = Means()
        self._validation_totals = dict.fromkeys(Unit, 0.0)
        self._validation_counts = dict.fromkeys(Unit, 0)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self.evaluate(batch)

    def on_validation_epoch_end(self) -> None:
        if counted := {unit: count for unit, count in self._validation_counts.items() if count}:
            share = sum(self._validation_totals[unit] / count for unit, count in counted.items())
            self.record("loss", share * self.ranks.count)
        metrics = self._means["val"].collect(self.ranks)
        for name, value in metrics.items():
            self.log(f"val/{name}", value, prog_bar=name in ("loss", "reward"), batch_size=1, sync_dist=True)
