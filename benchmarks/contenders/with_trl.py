"""TRL, tuned: no activation checkpointing, and small micro-batches of rows of like length."""

from tempfile import TemporaryDirectory

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from benchmarks.workload import LEARNING_RATE, Stopwatch, Workload


class Laps(TrainerCallback):
    def __init__(self, stopwatch: Stopwatch) -> None:
        self.stopwatch = stopwatch

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.stopwatch.start()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.stopwatch.lap()


def settings(workload: Workload, sequences_per_step: int, folder: str) -> dict:
    rows = max(size for size in range(1, workload.micro_batch_rows + 1) if sequences_per_step % size == 0)
    return {
        "output_dir": folder,
        "max_steps": len(workload.batches),
        "learning_rate": LEARNING_RATE,
        "per_device_train_batch_size": rows,
        "gradient_accumulation_steps": sequences_per_step // rows,
        "use_cpu": workload.device == "cpu",
        "bf16": workload.bf16,
        "activation_checkpointing": False,
        "save_strategy": "no",
        "shuffle_dataset": False,
    }


def sft(workload: Workload, stopwatch: Stopwatch) -> None:
    rows = [
        {"input_ids": ids, "labels": [id_ if on else -100 for id_, on in zip(ids, trained, strict=True)]}
        for batch in workload.encoded
        for ids, trained in batch
    ]
    with TemporaryDirectory() as folder:
        config = SFTConfig(
            **settings(workload, len(workload.batches[0]), folder),
            train_sampling_strategy="sequential",
            max_length=None,
        )
        SFTTrainer(
            workload.model, config, train_dataset=Dataset.from_list(rows), callbacks=[Laps(stopwatch)]
        ).train()


def grpo(workload: Workload, stopwatch: Stopwatch) -> None:
    with TemporaryDirectory() as folder:
        config = GRPOConfig(
            **settings(workload, len(workload.batches[0]) * workload.group_size, folder),
            num_generations=workload.group_size,
            max_completion_length=workload.max_new_tokens,
        )
        GRPOTrainer(
            workload.model,
            reward_funcs=[stopwatch.reward],
            args=config,
            train_dataset=Dataset.from_list(workload.rows),
            callbacks=[Laps(stopwatch)],
        ).train()
