"""The optimizer, and what happens to gradients before it steps."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from litpost.algorithms.trainer_settings import max_grad_norm
from litpost.errors import UsageError, require
from litpost.models.sharding import whole
from litpost.objectives import Schedule
from litpost.objectives.schedules import span_steps

OptimizerFactory = Callable[[Iterable, float], Optimizer]


@dataclass(eq=False)
class WeightGroup:
    """Weights with their own learning rate, schedule and clipping.

    Attributes:
        prefix: Comes before `lr` and `grad_norm` in the names of its metrics.
        max_grad_norm: None for the trainer's.
        delay: The fraction of the run or, from 1, the steps before these train. The schedule then begins.
        is_decayed: Whether weight decay applies, as it always does to the first group.
    """

    prefix: str
    modules: Sequence[nn.Module]
    lr: float
    schedule: Schedule
    max_grad_norm: float | None = None
    delay: float = 0.0
    is_decayed: bool = False

    def __post_init__(self) -> None:
        self.lr = float(self.lr)  # A NumPy number would not load from a checkpoint.

    @cached_property
    def weights(self) -> list[nn.Parameter]:
        return [weight for module in self.modules for weight in module.parameters() if weight.requires_grad]

    def first_step(self, total_steps: float) -> int:
        require(
            math.isfinite(total_steps) or not 0 < self.delay < 1,
            "A warm-up as a fraction needs the length of the run. Set trainer.max_steps, or give steps.",
        )
        return span_steps(self.delay, total_steps)

    def share_of_lr(self, step: int, total_steps: float) -> float:
        first = self.first_step(total_steps)
        return 0.0 if step < first else float(self.schedule(step - first, total_steps - first))


def build_optimizer(
    groups: list[WeightGroup], weight_decay: float, factory: OptimizerFactory | None
) -> Optimizer:
    """Only matrices are decayed."""
    require(groups[0].weights, "The actor has no trainable parameters.")
    if factory is None:
        parts = [
            {
                "params": weights,
                "lr": group.lr,
                "weight_decay": weight_decay * (decays and (group.is_decayed or group is groups[0])),
            }
            for group in groups
            for decays in (True, False)
            if (weights := [each for each in group.weights if (each.ndim > 1) == decays])
        ]
        return torch.optim.AdamW(parts, fused=True)
    parts = [{"params": group.weights, "lr": group.lr} for group in groups]
    try:
        return factory(parts if len(groups) > 1 else groups[0].weights, groups[0].lr)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"Cannot build the optimizer: {error}. It is called with the parameters and the module's lr."
        ) from error


class _Scheduler(LambdaLR):
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Works out the next rate again, because the saved one is for the run's length as it was then."""
        super().load_state_dict(state_dict)
        for part, share in zip(self.optimizer.param_groups, self.lr_lambdas, strict=True):
            part["lr"] = part["initial_lr"] * share(self.last_epoch)


def build_scheduler(optimizer: Optimizer, groups: list[WeightGroup], total_steps: float) -> LambdaLR:
    # Functions, not objects, which the scheduler would try to save.
    def shares(group: WeightGroup) -> Callable[[int], float]:
        return lambda step: group.share_of_lr(step, total_steps)

    return _Scheduler(optimizer, [shares(group) for group in _owners(optimizer, groups)])


def current_rates(optimizer: Optimizer, groups: list[WeightGroup]) -> dict[WeightGroup, float]:
    rates: dict[WeightGroup, float] = {}
    for group, part in zip(_owners(optimizer, groups), optimizer.param_groups, strict=True):
        rates.setdefault(group, float(part["lr"]))
    return rates


def set_rates(optimizer: Optimizer, groups: list[WeightGroup], rates: dict[str, float]) -> None:
    """By prefix, for this step, in place of what the scheduler set. A group with none gets 0."""
    for group, part in zip(_owners(optimizer, groups), optimizer.param_groups, strict=True):
        part["lr"] = float(rates.get(group.prefix, 0))


def _owners(optimizer: Optimizer, groups: list[WeightGroup]) -> list[WeightGroup]:
    """The group that each of the optimizer's own belongs to."""
    owner = {weight: group for group in groups for weight in group.weights}
    return [owner[part["params"][0]] if part["params"] else groups[0] for part in optimizer.param_groups]


def reaching_all(loss: Tensor, weights: list[nn.Parameter]) -> Tensor:
    """`loss`, giving a zero gradient to each weight that it does not use. DDP waits for every one."""
    pending, seen = [loss.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    used = {getattr(node, "variable", None) for node in seen}
    zeros = [weight.flatten()[:0].sum() for weight in weights if weight not in used]
    return loss + torch.stack(zeros).sum() if zeros else loss


def unscale_gradients(trainer: Trainer, optimizer: Optimizer) -> bool:
    """Whether there is a scaler. Lightning leaves a fused optimizer to unscale, which is too late."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    if scaler is not None and getattr(optimizer, "_step_supports_amp_scaling", False):
        scaler.unscale_(optimizer)
    return scaler is not None


def clip_gradients(trainer: Trainer, group: WeightGroup) -> float:
    """Clips as the group or else the trainer says, or to a norm of 1. Returns the norm before."""
    parameters = [each for each in group.weights if each.grad is not None]
    total = whole(torch.nn.utils.get_total_norm([each.grad for each in parameters if each.grad is not None]))
    norm = float(total)
    limit = max_grad_norm(trainer) if group.max_grad_norm is None else group.max_grad_norm
    if parameters and limit > 0 and math.isfinite(norm):
        if trainer.gradient_clip_algorithm == "value" and group.max_grad_norm is None:
            torch.nn.utils.clip_grad_value_(parameters, limit, foreach=False)  # Shards have no foreach clamp.
        elif norm > limit:
            torch.nn.utils.clip_grads_with_norm_(parameters, limit, total)
    return norm
