"""Runs that must not depend on the number of ranks."""

import time
from functools import partial

import torch

from litpost import SFT, ChatData
from litpost.objectives import ORPO, LeaveOneOut, Overlong, SequenceSurrogate
from tests.support import (
    PLAIN_SGD,
    Echo,
    dpo,
    env_grpo,
    fit,
    flat,
    grpo,
    gspo,
    kto,
    labelled,
    low_ids,
    odd_levels_only,
    pairs,
    ppo,
    prompts,
    rated,
    reward_modeling,
    sft,
    trainer,
    uneven_chats,
)
from tests.tiny import FORGETFUL, tiny_model, tiny_tokenizer


def one_outlier(completion_ids, level, **_):
    """Leaves whole updates, or one rank's share of them, with nothing to do."""
    return [float(ids[0] % 4 == 0 and each == 1) for ids, each in zip(completion_ids, level, strict=True)]


def logs_by_level(completions, level, log_metric, **_):
    for each in level:
        log_metric(f"level_{each}", 10.0 * each)
    return [float(each) for each in level]


class RecordsByRow(SFT):
    def loss(self, pack):
        for item in pack.items:
            self.record(f"length_{item.length}", float(item.length))
            self.record("length", float(item.length))
        return super().loss(pack)


def validate(module, rows, **ranks):
    data = ChatData(validation=rows, validation_batch_size=3)
    return trainer(**ranks).validate(module, data, verbose=False)[0]


def training(build, rows, batch_size, **options):
    def run(budget=None, **ranks):
        module = build(**{"micro_batch_tokens": budget} | PLAIN_SGD | options)
        return fit(module, ChatData(rows, batch_size=batch_size), **ranks)

    return run


def by_row(**options):
    return RecordsByRow(tiny_model(), tokenizer=tiny_tokenizer(), **options)


def with_a_spare_weight(**options):
    model = tiny_model()
    model.spare = torch.nn.Parameter(torch.ones(3))
    return sft(actor=model, **options)


TRAINING = {
    "sft-unused-weight": training(with_a_spare_weight, uneven_chats(3), 2),
    "sft-padded": training(partial(sft, "lfm2"), uneven_chats(7), 5),
    "sft": training(sft, uneven_chats(7), 5, micro_batch_tokens=70),
    "sft-idle-rank": training(sft, uneven_chats(3), 1),
    "sft-different-keys": training(by_row, uneven_chats(5), 5),
    "grpo": training(grpo, prompts(5), 3, group_size=3, micro_batch_tokens=50),
    "grpo-one-prompt": training(grpo, prompts(1), 1),
    "grpo-minibatches": training(grpo, prompts(5), 3, minibatch_size=5, kl_beta=0.1),
    "grpo-passes": training(grpo, prompts(5), 3, minibatch_size=11, passes=2, kl_beta=0.1),
    "grpo-idle-rank": training(grpo, prompts(3), 3, graders=[one_outlier], group_size=6, minibatch_size=2),
    "grpo-different-keys": training(grpo, prompts(4), 4, graders=[low_ids, logs_by_level]),
}
FAMILY = {
    "dpo": training(dpo, pairs(7), 5, sft_weight=0.1),
    "dpo-idle-rank": training(dpo, pairs(3), 1),
    "dpo-cached": training(dpo, pairs(7), 5, reference_cache="cache"),
    "dpo-lora": training(dpo, pairs(7), 5, lora={"r": 2}),
    "orpo": training(dpo, pairs(7), 5, preference_loss=ORPO()),
    "kto": training(kto, labelled(6), 5, reference=tiny_model(seed=1)),
    "reward": training(reward_modeling, rated(7), 5, centering=0.1),
    "reward-lora": training(reward_modeling, rated(7), 3, lora={"r": 2}),
    "ppo": training(ppo, prompts(7), 5, minibatch_size=3, passes=2, entropy_bonus=0.1, critic_warmup=1),
    "ppo-idle-rank": training(ppo, prompts(3), 1, whiten_advantages=False, critic_warmup=0),
    "ppo-shared": training(
        ppo, prompts(7), 5, shared_critic=True, kl_beta=0, minibatch_size=3, critic_warmup=1
    ),
    "ppo-lora": training(ppo, prompts(7), 5, lora={"r": 2}, critic_warmup=1),
    "episodes": training(env_grpo, prompts(5), 3, group_size=3, kl_beta=0.1),
    "episodes-per-turn": training(
        env_grpo, prompts(5), 3, per_turn=True, rerender_history=True, tokenizer=tiny_tokenizer(FORGETFUL)
    ),
    "episodes-ppo": training(ppo, prompts(5), 3, environment=Echo, critic_warmup=0),
    "gspo": training(gspo, prompts(5), 3, minibatch_size=5),
    "rloo": training(
        grpo,
        prompts(5),
        3,
        advantages=LeaveOneOut(),
        policy_loss=SequenceSurrogate(0.2, length_normalised=False),
        kl_beta=0.05,
        kl_in_reward=True,
    ),
    "dapo": training(
        grpo,
        prompts(9),
        3,
        graders=[odd_levels_only],
        resampling_rounds=2,
        overlong=Overlong(ramp=4, train_truncated=False),
    ),
}
TRAINING |= FAMILY
VALIDATION = {
    "dpo-7": lambda **ranks: validate(dpo(reference=tiny_model(seed=1), sft_weight=0.5), pairs(7), **ranks),
    "dpo-1": lambda **ranks: validate(dpo(reference=tiny_model(seed=1), sft_weight=0.5), pairs(1), **ranks),
    "kto-7": lambda **ranks: validate(kto(reference=tiny_model(seed=1)), labelled(7), **ranks),
    "reward-7": lambda **ranks: validate(reward_modeling(), rated(7), **ranks),
    "sft-7": lambda **ranks: validate(by_row(), uneven_chats(7), **ranks),
    "sft-1": lambda **ranks: validate(by_row(), uneven_chats(1), **ranks),
    "episodes-7": lambda **ranks: validate(env_grpo(), prompts(7), **ranks),
    "grpo-7": lambda **ranks: validate(grpo(graders=[low_ids, logs_by_level]), prompts(7), **ranks),
    "grpo-1": lambda **ranks: validate(grpo(graders=[low_ids, logs_by_level]), prompts(1), **ranks),
}


def export_then_load(**ranks):
    """The first rank is slow to write, and also exports alone."""
    module = sft(**PLAIN_SGD)
    trained = fit(module, uneven_chats(), steps=1, **ranks).weights
    if module.global_rank == 0:
        module.export("alone")
        time.sleep(1)
    module.export("stage")
    return torch.equal(flat(SFT("stage").parameters()), trained)


OTHERS = {
    "export": export_then_load,
    "bf16": lambda **ranks: fit(
        sft(**PLAIN_SGD),
        ChatData(uneven_chats(7), uneven_chats(3), batch_size=3),
        precision="bf16-mixed",
        **ranks,
    ),
}


def on_two_ranks():
    return {name: run(strategy="ddp", devices=2) for name, run in (TRAINING | VALIDATION | OTHERS).items()}
