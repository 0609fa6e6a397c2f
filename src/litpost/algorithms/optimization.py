"""The optimizer, and what happens to gradients before it steps."""

import math
from collections.abc import Callable, Iterable

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from litpost.errors import UsageError, require

OptimizerFactory = Callable[[Iterable, float], Optimizer]

DEFAULT_MAX_GRAD_NORM = 1.0


def build_optimizer(
    parameters: list[nn.Parameter], lr: float, weight_decay: float, factory: OptimizerFactory | None
) -> Optimizer:
    require(parameters, "The actor has no trainable parameters.")
    if factory is None:
        matrices = {"params": [each for each in parameters if each.ndim > 1], "weight_decay": weight_decay}
        biases_and_norms = {"params": [each for each in parameters if each.ndim <= 1], "weight_decay": 0.0}
        return torch.optim.AdamW([matrices, biases_and_norms], lr=lr, fused=True)
    try:
        return factory(parameters, lr)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"Cannot build the optimizer: {error}. It is called with the parameters and the module's lr."
        ) from error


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


def clip_gradients(trainer: Trainer, optimizer: Optimizer) -> float:
    """Clips as the trainer's settings say, to a norm of 1 if they say nothing. Returns the norm before."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    if scaler is not None and getattr(optimizer, "_step_supports_amp_scaling", False):
        scaler.unscale_(optimizer)  # Lightning leaves that to a fused optimizer, which is too late.
    parameters = [
        each for group in optimizer.param_groups for each in group["params"] if each.grad is not None
    ]
    total = torch.nn.utils.get_total_norm([each.grad for each in parameters])
    norm = float(total)
    limit = DEFAULT_MAX_GRAD_NORM if trainer.gradient_clip_val is None else trainer.gradient_clip_val
    if limit > 0 and math.isfinite(norm):
        if trainer.gradient_clip_algorithm == "value":
            torch.nn.utils.clip_grad_value_(parameters, limit)
        elif norm > limit:
            torch.nn.utils.clip_grads_with_norm_(parameters, limit, total)
    return norm
