"""litpost with its default settings, through `Trainer.fit`."""

import lightning as L

from benchmarks.workload import LEARNING_RATE, Stopwatch, Workload
from litpost import GRPO, SFT, ChatData
from litpost.algorithms import PostTrainingModule


class Laps(L.Callback):
    def __init__(self, stopwatch: Stopwatch) -> None:
        self.stopwatch = stopwatch

    def on_train_start(self, *_: object) -> None:
        self.stopwatch.start()

    def on_train_batch_end(self, *_: object) -> None:
        self.stopwatch.lap()


def fit(module: PostTrainingModule, workload: Workload, stopwatch: Stopwatch) -> None:
    trainer = L.Trainer(
        max_steps=len(workload.batches),
        accelerator=workload.device,
        devices=1,
        precision="bf16-mixed" if workload.bf16 else "32-true",
        logger=False,
        enable_checkpointing=False,
        callbacks=[Laps(stopwatch)],
    )
    trainer.fit(
        module, datamodule=ChatData(workload.rows, batch_size=len(workload.batches[0]), shuffle=False)
    )


def sft(workload: Workload, stopwatch: Stopwatch) -> None:
    fit(SFT(workload.model, lr=LEARNING_RATE), workload, stopwatch)


def grpo(workload: Workload, stopwatch: Stopwatch, algorithm: type[GRPO] = GRPO) -> None:
    sizes = {"group_size": workload.group_size, "max_new_tokens": workload.max_new_tokens}
    fit(algorithm(workload.model, [stopwatch.reward], lr=LEARNING_RATE, **sizes), workload, stopwatch)


class RolloutsOnly(GRPO):
    """Pays for everything that a rollout does in training, the refresh of the weights included."""

    def plan(self, batch: object) -> list:
        self.rollout(batch, self.group_size)
        return []

    def optimizer_step(self, *_: object) -> None:
        pass


def sampling(workload: Workload, stopwatch: Stopwatch) -> None:
    grpo(workload, stopwatch, RolloutsOnly)
