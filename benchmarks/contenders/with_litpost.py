"""litpost with its default settings, through `Trainer.fit`."""

import lightning as L
import torch

from benchmarks.workload import LEARNING_RATE, Stopwatch, Workload
from litpost import GRPO, SFT, ChatData
from litpost.algorithms import PostTrainingModule
from litpost.data import ChatFormat
from litpost.data.sequences import as_ids
from litpost.hardware import default_micro_batch_tokens, keep_freed_memory
from litpost.models import LanguageModel, load_model, load_tokenizer
from litpost.sampling import Request, SamplingRules, declared_stop_ids, sampler_for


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


def grpo(workload: Workload, stopwatch: Stopwatch) -> None:
    sizes = {"group_size": workload.group_size, "max_new_tokens": workload.max_new_tokens}
    fit(GRPO(workload.model, [stopwatch.reward], lr=LEARNING_RATE, **sizes), workload, stopwatch)


def sampling(workload: Workload, stopwatch: Stopwatch) -> None:
    """Each rollout pays for a refresh of the sampler's weights, as it does in training."""
    keep_freed_memory()
    actor = load_model(workload.model, "actor").to(workload.device)
    chat = ChatFormat(load_tokenizer(None, workload.model))
    model = LanguageModel(actor, torch.bfloat16 if workload.bf16 else torch.float32)
    sampler = sampler_for(model, chat.tokenizer, default_micro_batch_tokens(actor.device))
    rules = SamplingRules(workload.max_new_tokens, stop_ids=declared_stop_ids(actor, chat))
    stopwatch.start()
    for step, batch in enumerate(workload.encoded):
        model.weights_changed()
        requests = [
            Request(as_ids(ids), (step, row, sample))
            for row, (ids, _) in enumerate(batch)
            for sample in range(workload.group_size)
        ]
        stopwatch.reward([completion.ids for completion in sampler.sample(requests, rules)])
        stopwatch.lap()
