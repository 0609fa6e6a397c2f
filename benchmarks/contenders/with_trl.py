"""TRL, tuned: no activation checkpointing, a bf16 reference, and small micro-batches."""

from collections.abc import Callable
from functools import partial
from tempfile import TemporaryDirectory

from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import (
    DPOConfig,
    DPOTrainer,
    GRPOConfig,
    GRPOTrainer,
    KTOConfig,
    KTOTrainer,
    RewardConfig,
    RewardTrainer,
    SFTConfig,
    SFTTrainer,
)

from benchmarks.contenders.with_plain import load_frozen
from benchmarks.workload import BETA, LEARNING_RATE, LORA, PAIRED, Encoded, Stopwatch, Workload

IN_GROUPS = ("grpo", "gspo")
IN_ORDER_AND_WHOLE = {"train_sampling_strategy": "sequential", "max_length": None}


class Laps(TrainerCallback):
    def __init__(self, stopwatch: Stopwatch) -> None:
        self.stopwatch = stopwatch

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.stopwatch.start()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.stopwatch.lap()


def settings(workload: Workload, rows_per_step: int, folder: str) -> dict:
    most = max(workload.micro_batch_rows // 2, 1) if workload.task in PAIRED else workload.micro_batch_rows
    rows = max(size for size in range(1, most + 1) if rows_per_step % size == 0)
    return {
        "output_dir": folder,
        "max_steps": len(workload.batches),
        "learning_rate": LEARNING_RATE,
        "per_device_train_batch_size": rows,
        "gradient_accumulation_steps": rows_per_step // rows,
        "use_cpu": workload.device == "cpu",
        "bf16": workload.bf16,
        "activation_checkpointing": False,
        "save_strategy": "no",
        "model_init_kwargs": {"dtype": "bfloat16"} if workload.lora and workload.bf16 else None,
    } | ({"shuffle_dataset": False} if workload.task in IN_GROUPS else IN_ORDER_AND_WHOLE)


def train(
    trainer: Callable, config: Callable, rows: list[dict], workload: Workload, stopwatch: Stopwatch
) -> None:
    rows_per_step = len(workload.batches[0]) * (workload.group_size if workload.task in IN_GROUPS else 1)
    with TemporaryDirectory() as folder:
        arguments = config(**settings(workload, rows_per_step, folder))
        trainer(
            workload.model,
            args=arguments,
            train_dataset=Dataset.from_list(rows),
            callbacks=[Laps(stopwatch)],
            peft_config=LoraConfig(**LORA) if workload.lora else None,
        ).train()


def with_reference(trainer: type, workload: Workload) -> Callable:
    """In the compute type. TRL's own is fp32, and is cast at each use. An adapter needs none."""
    return trainer if workload.lora else partial(trainer, ref_model=load_frozen(workload))


def pairs(workload: Workload) -> list[tuple[Encoded, Encoded]]:
    return [pair for batch in workload.encoded for pair in zip(batch[::2], batch[1::2], strict=True)]


def sft(workload: Workload, stopwatch: Stopwatch) -> None:
    rows = [
        {"input_ids": ids, "labels": [id_ if on else -100 for id_, on in zip(ids, trained, strict=True)]}
        for batch in workload.encoded
        for ids, trained in batch
    ]
    train(SFTTrainer, SFTConfig, rows, workload, stopwatch)


def dpo(workload: Workload, stopwatch: Stopwatch) -> None:
    class Tokenised(DPOTrainer):
        def _prepare_dataset(self, dataset: Dataset, *_: object) -> Dataset:
            return dataset

    rows = []
    for (chosen, trained), (rejected, _) in pairs(workload):
        start = trained.index(True)
        rows.append(
            {"prompt_ids": chosen[:start], "chosen_ids": chosen[start:], "rejected_ids": rejected[start:]}
        )
    train(with_reference(Tokenised, workload), partial(DPOConfig, beta=BETA), rows, workload, stopwatch)


def reward(workload: Workload, stopwatch: Stopwatch) -> None:
    rows = [
        {"chosen_ids": chosen, "rejected_ids": rejected} for (chosen, _), (rejected, _) in pairs(workload)
    ]
    train(RewardTrainer, RewardConfig, rows, workload, stopwatch)


def kto(workload: Workload, stopwatch: Stopwatch) -> None:
    train(
        with_reference(KTOTrainer, workload),
        partial(KTOConfig, beta=BETA),
        workload.rows,
        workload,
        stopwatch,
    )


def grpo(workload: Workload, stopwatch: Stopwatch, **options: str) -> None:
    sizes = {"num_generations": workload.group_size, "max_completion_length": workload.max_new_tokens}
    trainer = partial(GRPOTrainer, reward_funcs=[stopwatch.reward])
    train(trainer, partial(GRPOConfig, **sizes, **options), workload.rows, workload, stopwatch)


gspo = partial(grpo, importance_sampling_level="sequence", loss_type="grpo")
