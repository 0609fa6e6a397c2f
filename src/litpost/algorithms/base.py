"""The training step, written once for every algorithm."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.optim import Optimizer

from litpost.algorithms.optimization import (
    OptimizerFactory,
    WeightGroup,
    build_optimizer,
    build_scheduler,
    clip_gradients,
    current_rates,
    reaching_all,
    unscale_gradients,
)
from litpost.algorithms.trainer_settings import total_steps
from litpost.algorithms.watched import WatchedModule
from litpost.cluster.strategies import settle_buckets
from litpost.data import Batch, ChatFormat, Pack, Row, Update
from litpost.errors import require, require_between, require_instance
from litpost.models.loading import ModelSource
from litpost.objectives import Cosine, Schedule, Term, Unit
from litpost.objectives.routing import balancing_loss
from litpost.seeding import Purpose, derive_seed, torch_seed

_READ_TOKENS = Unit(lambda item: sum(len(each.inputs) for each in item.sequences))


class PostTrainingModule(WatchedModule, ABC):
    """An algorithm says how a row is encoded and what a pack's loss is. This class does the rest.

    Args:
        actor: The model to train: a Hub name, a folder, or a loaded Transformers model.
        lr: The peak learning rate.
        schedule: How the rate changes. Defaults to a warm-up over a tenth of the run, then a cosine.
        weight_decay: For the default optimizer. Biases and norms are not decayed.
        optimizer: Any optimizer in place of fused AdamW. It is called with the parameters and `lr`.
        skip_nonfinite_gradients: Skip an update whose gradients are not finite, instead of stopping.
        router_loss: The weight of a mixture of experts' balancing loss. It depends on the packs.
    """

    encoding_options: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        actor: ModelSource,
        lr: float = 1e-6,
        schedule: Schedule | None = None,
        weight_decay: float = 0.0,
        optimizer: OptimizerFactory | None = None,
        skip_nonfinite_gradients: bool = False,
        router_loss: float = 0.0,
        **kwargs: Any,
    ) -> None:
        require_between(0, math.inf, lr=lr, weight_decay=weight_decay, router_loss=router_loss)
        require_instance(Schedule, schedule=schedule)
        require(
            not (optimizer and weight_decay), "weight_decay cannot apply to your optimizer: set it there."
        )
        super().__init__(actor, **kwargs)
        self._experts_per_token = getattr(self.actor.config.get_text_config(), "num_experts_per_tok", 0)
        require(
            not router_loss or self._experts_per_token,
            "router_loss cannot apply: the actor is no mixture of experts.",
        )
        if getattr(self.actor.config.get_text_config(), "output_router_logits", False) and not router_loss:
            rank_zero_warn("The actor's config asks for a router loss. Set router_loss to add one.")
        self.router_loss = router_loss
        self.lr = lr
        self.schedule = schedule or Cosine()
        self.weight_decay = float(weight_decay)
        self.optimizer_factory = optimizer
        self.skip_nonfinite_gradients = skip_nonfinite_gradients
        self.current_pack: Pack | None = None
        self.groups: list[WeightGroup] = []
        self._updates: list[Update] = []
        self._validated: list[Any] = []
        self._validation_totals: dict[Unit, float] = {}

    # What an algorithm provides.

    @abstractmethod
    def encode(self, row: Row, chat: ChatFormat) -> Any:
        """Tokenise one row, before training. Raise `RowError` if it cannot be used."""

    @abstractmethod
    def loss(self, pack: Pack) -> Sequence[Term]:
        """The loss terms of one pack, as sums."""

    def encoding_key(self) -> Any:
        """What `encode` depends on besides the tokenizer, for the cache. None keeps the rows in memory."""
        is_ours = type(self).encode.__module__.startswith("litpost.")
        options = {
            name: each for name, each in self._options.items() if name.startswith(self.encoding_options)
        }
        return (
            [type(self).encode.__qualname__, inspect.getsource(type(self).encode), options]
            if is_ours
            else None
        )

    def items(self, batch: Batch) -> Sequence[Any]:
        """What `loss` sees as a pack's items. By default, the rows as they were encoded."""
        return batch.examples

    def plan(self, batch: Batch) -> list[Update]:
        """The optimizer updates of one step, as many on every rank."""
        items = self.items(batch)
        whole = sum(len(each.ids) for item in items for each in item.sequences)
        self.token_counts["prompt"] += 0 if self.trains_classifier else whole - Unit.TOKENS.total(items)
        return [self.planner.update(items)]

    def evaluate(self, batch: Batch) -> None:
        """Record the metrics of one validation batch. By default, whatever `loss` records, and the loss."""
        items, totals = self.items(batch), self._validation_totals
        self._validated += items
        for pack in self.planner.packs(items):
            for term in self._terms(pack):
                totals[term.unit] = totals.get(term.unit, 0.0) + float(term.total)

    def weight_groups(self) -> list[WeightGroup]:
        """The weights to train, the actor's first. In a fit, the result is `self.groups`."""
        return [WeightGroup("", [self], self.lr, self.schedule)]

    def _terms(self, pack: Pack) -> Sequence[Term]:
        """A filler's loss counts for nothing, and records nothing."""
        self._is_filling, self.current_pack = pack.is_filler, pack
        try:
            return [
                term._replace(total=term.total * 0) if pack.is_filler else term for term in self.loss(pack)
            ]
        finally:
            self._is_filling = False

    # The step. Lightning counts one optimizer step for each batch, however many updates it holds.

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        self.zero_grad()
        self.runners.weights_changed()
        if self.dropout:
            torch.manual_seed(torch_seed(derive_seed(Purpose.DROPOUT, batch.index, self.ranks.index)))
        with torch.no_grad():
            self._updates = self.plan(batch)
        unit = _READ_TOKENS if self.trains_classifier else Unit.TOKENS
        self.token_counts["trained"] = sum(update.count(unit) for update in self._updates)

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        for group, lr in current_rates(optimizer, self.groups).items():
            self.record(f"{group.prefix}lr", lr)
        self.is_mid_run = True
        while self._updates:
            self.clock.switch("forward_backward")
            optimizer.step(closure=optimizer_closure)  # Calls `training_step`, then the last backward.
            self.runners.weights_changed()
            del self._updates[0]
        self.current_pack = None
        self.log_step()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """All of one update but its last backward pass, which is the only one that DDP reduces."""
        self.zero_grad()
        update, shards = self._updates[0], self.runners.shards
        early = update.packs if shards else update.packs[:-1]  # FSDP reduces in every backward pass.
        loss = torch.zeros((), dtype=torch.float32, device=self.device)
        for pack in early:
            part = self._normalised_loss(pack, update)
            self.trainer.strategy.backward(part, self.trainer.optimizers[0])
            loss += part.detach()
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        if shards:
            shards.finish_gradients(weights)
            loss.requires_grad_()
        else:
            last = self._normalised_loss(update.packs[-1], update) if update.packs else 0
            loss = reaching_all(loss + last, weights)
        self.record("loss", loss)
        return loss

    def _normalised_loss(self, pack: Pack, update: Update) -> Tensor:
        """The one place where losses are divided. DDP averages over ranks, so that is undone here."""
        terms = self._routed_terms(pack) if self.router_loss else self._terms(pack)
        return torch.stack(
            [term.total * (self.ranks.count / update.count(term.unit)) for term in terms]
        ).sum()

    def _routed_terms(self, pack: Pack) -> Sequence[Term]:
        """Each pack's balancing loss counts by its trained tokens."""
        with self.backbones()[0].noting_router_logits() as logits:
            terms = self._terms(pack)
        if not logits or pack.is_filler:
            return terms
        self.record("router_loss", loss := balancing_loss(logits, self._experts_per_token))
        return [*terms, Term(self.router_loss * loss * sum(pack.tokens_per_item), Unit.TOKENS)]

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        with torch.autocast(self.device.type, enabled=False), self.runners.accumulating():
            loss.backward(*args, **kwargs)

    def optimizer_zero_grad(self, *args: Any) -> None:
        """Lightning calls this after `training_step`, when it would erase the earlier packs' gradients."""

    def configure_gradient_clipping(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        self.clock.switch("optimizer")
        has_scaler, is_finite = unscale_gradients(self.trainer, optimizer), True
        for group in self.groups:
            if self.is_waiting(group):  # With no gradient, the optimizer's state does not move either.
                for weight in group.weights:
                    weight.grad = None
            if math.isfinite(norm := clip_gradients(self.trainer, group)):
                self.record(f"{group.prefix}grad_norm", norm)
            else:
                is_finite = False
        if has_scaler:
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
        self.groups = self.weight_groups()
        optimizer = build_optimizer(self.groups, self.weight_decay, self.optimizer_factory)
        self.note_optimizer(optimizer if self.optimizer_factory else None)
        scheduler = build_scheduler(optimizer, self.groups, total_steps(self.trainer))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def is_waiting(self, group: WeightGroup) -> bool:
        return bool(group.delay) and self.global_step < group.first_step(total_steps(self.trainer))

    def on_fit_start(self) -> None:
        super().on_fit_start()
        if not self.has_adapter:
            self.actor.name_or_path = ""  # Or a later adapter would name the untrained model as its base.
        settle_buckets(self.trainer.strategy.model)
        self.train()  # Only to spare the user Lightning's warning: the working copy has its own mode.

    def on_fit_end(self) -> None:
        super().on_fit_end()
        self.is_mid_run = False
        self.zero_grad()
        self.eval()

    # Validation. Every rank sees every batch and computes its share, so each row counts once.

    def on_validation_epoch_start(self) -> None:
        self.runners.weights_changed()
        super().on_validation_epoch_start()
        self._validated, self._validation_totals = [], {}

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self.evaluate(batch)

    def on_validation_epoch_end(self) -> None:
        if self._validated:
            share = sum(
                total / unit.total(self._validated) for unit, total in self._validation_totals.items()
            )
            self.record("loss", share * self.ranks.count)
        self._validated, self._validation_totals, self.current_pack = [], {}, None
        super().on_validation_epoch_end()
