"""What a Trainer's settings mean for litpost, and which ones it refuses."""

import math

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities import rank_zero_warn

from litpost.data import Batch, ChatData
from litpost.errors import UsageError, require

_COMPUTE_TYPES = {
    "32-true": torch.float32,
    "bf16-mixed": torch.bfloat16,
    "bf16-true": torch.bfloat16,
    "16-mixed": torch.float16,
}


def data_of(trainer: Trainer) -> ChatData:
    data = getattr(trainer, "datamodule", None)
    if not isinstance(data, ChatData):
        raise UsageError("Give the data as ChatData: trainer.fit(module, datamodule=ChatData(...)).")
    return data


def check_trainer(trainer: Trainer) -> None:
    require(
        trainer.accumulate_grad_batches == 1,
        "accumulate_grad_batches must be 1. Set ChatData's batch_size to the rows you want in a step; "
        "micro_batch_tokens limits the memory that they take.",
    )
    strategy = trainer.strategy
    require(
        isinstance(strategy, SingleDeviceStrategy | DDPStrategy)
        and not isinstance(strategy, DeepSpeedStrategy),
        f"{type(strategy).__name__} is not supported. Use one device or strategy='ddp'.",
    )
    require(
        trainer.precision in _COMPUTE_TYPES,
        f"precision must be one of {', '.join(_COMPUTE_TYPES)}; got {trainer.precision}.",
    )
    require(
        not getattr(trainer, "overfit_batches", 0),
        "overfit_batches cannot apply. Give ChatData only the rows to overfit.",
    )
    require(
        (trainer.gradient_clip_val or 0) >= 0, "gradient_clip_val must not be negative. 0 switches it off."
    )
    require(
        trainer.val_check_interval == 1 or "validation" in data_of(trainer).sources,
        "val_check_interval cannot apply: there is no validation data.",
    )
    if trainer.precision == "bf16-true":
        rank_zero_warn(
            "With precision='bf16-true', the weights are rounded for good and small updates round away. "
            "'bf16-mixed' keeps both."
        )


def compute_type(trainer: Trainer) -> torch.dtype:
    return _COMPUTE_TYPES[trainer.precision]


def total_steps(trainer: Trainer) -> float:
    """Infinite if the run has no limit in steps or epochs."""
    steps = trainer.estimated_stepping_batches
    return math.inf if steps < 0 else steps


def batches_of_run(trainer: Trainer) -> list[Batch]:
    """Batches that hold every row which this fit or validation will meet, as it first meets them."""
    data = data_of(trainer)
    batches = list(data.val_dataloader())
    if trainer.state.fn != "fit":
        return batches
    train = data.train_dataloader()
    count = int(min(trainer.global_step + total_steps(trainer), len(train)))
    return [train.batch(index) for index in range(count)] + batches
