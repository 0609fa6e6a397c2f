"""litpost with its default settings, through `Trainer.fit`."""

import lightning as L
import torch

from benchmarks.workload import BETA, LEARNING_RATE, TURNS, Stopwatch, Workload, observation
from litpost import DPO, GRPO, PPO, SFT, ChatData, RewardModeling
from litpost.algorithms import PostTrainingModule
from litpost.data import ChatFormat
from litpost.data.sequences import as_ids
from litpost.environments import Environment, Step
from litpost.hardware import default_micro_batch_tokens, keep_freed_memory
from litpost.models import LanguageModel, Runners, load_tokenizer
from litpost.models.roles import load_trainable
from litpost.models.working_copy import narrow_frozen_weights
from litpost.rollout import ModelAgent, Occasion, Player
from litpost.sampling import Request, Sampler, SamplingRules, declared_stop_ids, sampler_for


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


def dpo(workload: Workload, stopwatch: Stopwatch) -> None:
    fit(DPO(workload.model, BETA, lr=LEARNING_RATE), workload, stopwatch)


def reward(workload: Workload, stopwatch: Stopwatch) -> None:
    fit(RewardModeling(workload.model, lr=LEARNING_RATE), workload, stopwatch)


def ppo(workload: Workload, stopwatch: Stopwatch) -> None:
    """With no warm-up, in which the actor would not train."""
    settings = {"max_new_tokens": workload.max_new_tokens, "kl_beta": BETA, "critic_warmup": 0}
    fit(PPO(workload.model, [stopwatch.reward], lr=LEARNING_RATE, **settings), workload, stopwatch)


def grpo(workload: Workload, stopwatch: Stopwatch) -> None:
    sizes = {"group_size": workload.group_size, "max_new_tokens": workload.max_new_tokens}
    fit(GRPO(workload.model, [stopwatch.reward], lr=LEARNING_RATE, **sizes), workload, stopwatch)


def sampler_of(workload: Workload, lora: bool = False) -> tuple[Sampler, Runners, ChatFormat, SamplingRules]:
    keep_freed_memory()
    actor = load_trainable(workload.model, "actor", lora, classifier=False).to(workload.device)
    chat = ChatFormat(load_tokenizer(None, workload.model))
    dtype = torch.bfloat16 if workload.bf16 else torch.float32
    narrow_frozen_weights(actor, dtype)
    runners = Runners(dtype)
    model = runners.of(actor, LanguageModel, actor.device)
    sampler = sampler_for(model, chat.tokenizer, default_micro_batch_tokens(actor.device))
    return (
        sampler,
        runners,
        chat,
        SamplingRules(workload.max_new_tokens, stop_ids=declared_stop_ids(actor, chat)),
    )


def episodes(workload: Workload, stopwatch: Stopwatch) -> None:
    class Asks(Environment):
        def step(self, message: dict) -> Step:
            return Step(observation(message["content"], workload.rows))

    sampler, runners, chat, rules = sampler_of(workload)
    player = Player([stopwatch.reward], None, Asks, TURNS, timeout=60, max_failures=0)
    stopwatch.start()
    for step, batch in enumerate(workload.batches):
        runners.weights_changed()
        prompts = [player.encode(row, chat) for row in batch]
        player.play(ModelAgent(sampler, chat, rules), prompts, workload.group_size, Occasion((step,)))
        stopwatch.lap()


def sampling(workload: Workload, stopwatch: Stopwatch, lora: bool = False) -> None:
    """Each rollout pays for a refresh of the sampler's weights, as it does in training."""
    sampler, runners, _, rules = sampler_of(workload, lora)
    stopwatch.start()
    for step, batch in enumerate(workload.encoded):
        runners.weights_changed()
        requests = [
            Request(as_ids(ids), (step, row, sample))
            for row, (ids, _) in enumerate(batch)
            for sample in range(workload.group_size)
        ]
        stopwatch.reward([completion.ids for completion in sampler.sample(requests, rules)])
        stopwatch.lap()
