"""litpost with its default settings, through `Trainer.fit`."""

from typing import Any

import lightning as L
import torch

import litpost
from benchmarks.workload import BETA, LEARNING_RATE, LORA, TURNS, Stopwatch, Workload, observation
from litpost import ChatData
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

    def on_train_batch_end(self, _: object, module: PostTrainingModule, *__: object) -> None:
        if lengths := self.stopwatch.completions:
            lengths[-1] = [each for share in module.ranks.gather(lengths[-1]) for each in share]
        self.stopwatch.lap()


def asking(rows: list[dict]) -> type[Environment]:
    class Asks(Environment):
        def step(self, message: dict) -> Step:
            return Step(observation(message["content"], rows))

    return Asks


def module_settings(workload: Workload, grader: Any, environment: Any) -> tuple[str, dict]:
    """The class, and its arguments. PPO has no warm-up, in which the actor would not train."""
    sampled = {"graders": [grader], "max_new_tokens": workload.max_new_tokens}
    grouped = sampled | {"group_size": workload.group_size}
    kind, own = {
        "sft": ("SFT", {}),
        "dpo": ("DPO", {"beta": BETA}),
        "kto": ("KTO", {"beta": BETA}),
        "reward": ("RewardModeling", {}),
        "ppo": ("PPO", sampled | {"kl_beta": BETA, "critic_warmup": 0}),
        "grpo": ("GRPO", grouped),
        "gspo": ("GSPO", grouped),
        "env_grpo": ("EnvGRPO", grouped | {"environment": environment, "max_turns": TURNS}),
    }[workload.task]
    role = "backbone" if workload.task == "reward" else "actor"
    options = {"lora": LORA if workload.lora else None, "compile_layers": workload.compile_layers}
    return kind, own | options | {role: workload.model, "lr": LEARNING_RATE}


def trainer_settings(workload: Workload) -> dict:
    return {
        "max_steps": len(workload.batches),
        "accelerator": workload.device,
        "devices": workload.ranks,
        "precision": "bf16-mixed" if workload.bf16 else "32-true",
    }


def fit(workload: Workload, stopwatch: Stopwatch) -> None:
    kind, arguments = module_settings(workload, stopwatch.reward, asking(workload.rows))
    trainer = L.Trainer(
        **trainer_settings(workload), logger=False, enable_checkpointing=False, callbacks=[Laps(stopwatch)]
    )
    data = ChatData(workload.rows, batch_size=len(workload.batches[0]), shuffle=False)
    trainer.fit(getattr(litpost, kind)(**arguments), datamodule=data)


sft = dpo = kto = reward = ppo = grpo = gspo = env_grpo = fit


def sampler_of(workload: Workload) -> tuple[Sampler, Runners, ChatFormat, SamplingRules]:
    keep_freed_memory()
    actor = load_trainable(workload.model, "actor", LORA if workload.lora else None, classifier=False).to(
        workload.device
    )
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
    sampler, runners, chat, rules = sampler_of(workload)
    player = Player([stopwatch.reward], None, asking(workload.rows), TURNS, timeout=60, max_failures=0)
    stopwatch.start()
    for step, batch in enumerate(workload.batches):
        runners.weights_changed()
        prompts = [player.encode(row, chat) for row in batch]
        player.play(ModelAgent(sampler, chat, rules), prompts, workload.group_size, Occasion((step,)))
        stopwatch.lap()


def sampling(workload: Workload, stopwatch: Stopwatch) -> None:
    """Each rollout pays for a refresh of the sampler's weights, as it does in training."""
    sampler, runners, _, rules = sampler_of(workload)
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
