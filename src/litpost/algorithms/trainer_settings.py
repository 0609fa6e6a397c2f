"""What a Trainer's settings mean for litpost, and which ones it refuses."""

import math
from typing import TypeVar

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    SingleDeviceStrategy,
    SingleDeviceXLAStrategy,
    XLAStrategy,
)
from lightning.pytorch.utilities import rank_zero_warn

from litpost.cluster.strategies import ShardedStrategy
from litpost.data import Batch, ChatData
from litpost.distributed import Ranks
from litpost.errors import UsageError, require
from litpost.graders import TrainerState

CallbackT = TypeVar("CallbackT", bound=Callback)

COMPUTE_TYPES = {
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


def ranks_of(trainer: Trainer) -> Ranks:
    return Ranks(trainer.global_rank, trainer.world_size)


def callbacks_of(trainer: Trainer, kind: type[CallbackT]) -> list[CallbackT]:
    return [each for each in trainer.callbacks if isinstance(each, kind)]  # type: ignore[attr-defined]


def check_accumulation(batches: int) -> None:
    require(
        batches == 1,
        "accumulate_grad_batches must be 1. Set ChatData's batch_size to the rows you want in a step; "
        "micro_batch_tokens limits the memory that they take.",
    )


def check_precision(precision: object) -> None:
    require(
        precision in COMPUTE_TYPES, f"precision must be one of {', '.join(COMPUTE_TYPES)}; got {precision}."
    )


def check_strategy(kind: type) -> None:
    require(
        issubclass(kind, SingleDeviceStrategy | DDPStrategy | ShardedStrategy)
        and not issubclass(kind, DeepSpeedStrategy | SingleDeviceXLAStrategy | XLAStrategy),
        f"{kind.__name__} is not supported. Use one device, strategy='ddp', or for FSDP2 "
        "ModelParallelStrategy (fsdp2 on the command line).",
    )


def check_trainer(trainer: Trainer) -> None:
    strategy = trainer.strategy
    check_accumulation(trainer.accumulate_grad_batches)
    check_strategy(type(strategy))
    require(
        getattr(strategy, "_model_averaging_period", None) is None,
        "Local SGD is not supported: the ranks' weights would differ.",
    )
    if isinstance(strategy, ShardedStrategy):
        require(
            trainer.precision in ("32-true", "bf16-mixed"),
            f"precision={trainer.precision!r} cannot apply to sharded weights. Use 'bf16-mixed'.",
        )
        require(
            not callbacks_of(trainer, WeightAveraging), "WeightAveraging cannot apply to sharded weights."
        )
    check_precision(trainer.precision)
    require(
        not getattr(trainer, "overfit_batches", 0),
        "overfit_batches cannot apply. Give ChatData only the rows to overfit.",
    )
    require(
        (trainer.gradient_clip_val or 0) >= 0, "gradient_clip_val must not be negative. 0 switches it off."
    )
    require(
        # Lightning sets no such attribute for an interval of time.
        getattr(trainer, "val_check_interval", None) == 1 or "validation" in data_of(trainer).sources,
        "val_check_interval cannot apply: there is no validation data.",
    )
    if trainer.precision == "bf16-true":
        rank_zero_warn(
            "With precision='bf16-true', the weights are rounded for good and small updates round away. "
            "'bf16-mixed' keeps both."
        )


def compute_type(trainer: Trainer) -> torch.dtype:
    return COMPUTE_TYPES[trainer.precision]


def max_grad_norm(trainer: Trainer) -> float:
    return 1.0 if trainer.gradient_clip_val is None else trainer.gradient_clip_val


def total_steps(trainer: Trainer) -> float:
    """Infinite if the run has no limit in steps or epochs."""
    steps = trainer.estimated_stepping_batches
    return math.inf if steps < 0 else steps


def is_last_step(trainer: Trainer) -> bool:
    is_stopping = trainer.should_stop and trainer.fit_loop._can_stop_early
    return is_stopping or trainer.global_step >= total_steps(trainer)


def is_after_a_step(trainer: Trainer) -> bool:
    """Whether this validation is of what a fit has trained, and so may be judged."""
    return trainer.state.fn == "fit" and trainer.global_step > 0 and not trainer.sanity_checking


def grader_state(trainer: Trainer) -> TrainerState:
    if trainer.state.fn != "fit":
        return TrainerState(trainer.global_step)
    steps, epoch = total_steps(trainer), trainer.global_step / trainer.num_training_batches
    return TrainerState(trainer.global_step, int(steps) if math.isfinite(steps) else -1, epoch)


def batches_of_run(trainer: Trainer) -> list[Batch]:
    """Batches that hold every row which this fit or validation will meet, as it first meets them."""
    data = data_of(trainer)
    batches = list(data.val_dataloader())
    if trainer.state.fn != "fit":
        return batches
    train = data.train_dataloader()
    count = int(min(trainer.global_step + total_steps(trainer), len(train)))
    return [train.batch(index) for index in range(count)] + batches
