"""FSDP2 on two CPU ranks, against one rank."""

import gc
import weakref
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.tensor import DTensor

from litpost import SFT, ChatData, UsageError
from tests.algorithms.rank_scenarios import TRAINING, VALIDATION, training
from tests.processes import on_ranks
from tests.support import (
    PLAIN_SGD,
    assert_close_in_norm,
    assert_runs_agree,
    dpo,
    fit,
    flat,
    grpo,
    pairs,
    ppo,
    prompts,
    sft,
    uneven_chats,
)
from tests.tiny import tiny_model, with_vision_tower


def keeping_norms_in_fp32(**options):
    model = tiny_model()
    model._keep_in_fp32_modules_strict = {"model.norm"}
    return sft(actor=model, **options)


SCENARIOS = TRAINING | {
    "tied": training(partial(dpo, "gemma2"), pairs(5), 5, micro_batch_tokens=40),
    "recomputed": training(grpo, prompts(5), 3, activation_checkpointing=True, lora={"r": 1}, kl_beta=0.1),
    "vision": training(lambda **options: sft(actor=with_vision_tower(), **options), uneven_chats(3), 3),
    "padded-sampler": training(partial(grpo, "lfm2"), prompts(3), 3),
    "fp32-norms": training(keeping_norms_in_fp32, uneven_chats(5), 5, micro_batch_tokens=70),
    "clipped-by-value": partial(TRAINING["sft"], gradient_clip_val=0.01, gradient_clip_algorithm="value"),
}
HALF = {
    name: partial(SCENARIOS[name], precision="bf16-mixed")
    for name in ("dpo", "dpo-lora", "reward", "fp32-norms")
}


def sharded():
    return {"strategy": ModelParallelStrategy(), "devices": 2}


class Inside(L.Callback):
    """What a sharded run looks like from within."""

    def on_train_batch_end(self, trainer, module, *_):
        def share(tensors):
            tensors = list(tensors)
            return sum(each.to_local().numel() for each in tensors) / sum(each.numel() for each in tensors)

        moments = [state["exp_avg"] for state in trainer.optimizers[0].state.values()]
        parts = (
            module.actor.parameters(),
            module.critic.parameters(),
            module.reference.parameters(),
            moments,
        )
        self.shares = [round(share(part), 2) for part in parts]
        module.export("midway")
        self.replies = module.generate(["Hello"], 4)
        gc.disable()
        weight = weakref.ref(module.sampler.model.source.lm_head.weight)
        self.frees_the_copy = weight() is None
        gc.enable()


def look_inside():
    module, inside = ppo(lr=1e-2, critic_warmup=0), Inside()
    fit(module, ChatData(prompts(), prompts(3)), 2, [inside], **sharded())
    return {
        "shares": inside.shares,
        "frees the copy": inside.frees_the_copy,
        "is whole after": not any(isinstance(each, DTensor) for each in module.parameters()),
        "exported": torch.equal(flat(SFT("midway").parameters()), flat(module.actor.parameters())),
        "replies": inside.replies == module.generate(["Hello"], 4),
    }


def refusal(module, **settings):
    with pytest.raises(UsageError) as raised:
        fit(module, uneven_chats(), **sharded() | settings)
    return str(raised.value)


def all_sharded():
    results = {name: run(**sharded()) for name, run in (SCENARIOS | VALIDATION).items()}
    results |= {f"half {name}": run(**sharded()) for name, run in HALF.items()}
    return results | {
        "inside": look_inside(),
        "tensor parallel": refusal(sft(), strategy=ModelParallelStrategy(1, 2)),
        "bf16-true": refusal(sft(), precision="bf16-true"),
        "unlike": refusal(sft(actor=tiny_model(seed=torch.distributed.get_rank()), **PLAIN_SGD)),
    }


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_ranks(2, all_sharded, folder=tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", SCENARIOS)
def test_sharded_ranks_train_as_one_does(name, ranks):
    alone = SCENARIOS[name]()
    for results in ranks:
        assert_runs_agree(results[name], alone)


@pytest.mark.parametrize("name", VALIDATION)
def test_sharded_ranks_validate_as_one_does(name, ranks):
    assert [results[name] for results in ranks] == [pytest.approx(VALIDATION[name](), rel=1e-5)] * 2


@pytest.mark.parametrize("name", HALF)
def test_mixed_precision_is_the_same_arithmetic(name, ranks):
    found, alone = ranks[0][f"half {name}"], HALF[name]()
    assert_close_in_norm(found.gradients[0], alone.gradients[0], 2e-2)
    assert found.weights.dtype == torch.float32
    if "lora" in name:
        assert found.series("train/margin")[0] == 0


def test_each_rank_holds_half_and_the_module_is_whole_again_afterwards(ranks):
    for results in ranks:
        inside = dict(results["inside"])
        assert inside.pop("shares") == [0.5] * 4
        assert inside == dict.fromkeys(inside, True)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("tensor parallel", "tensor_parallel_size cannot apply"),
        ("bf16-true", "cannot apply to sharded weights"),
        ("unlike", "The ranks start from different weights"),
    ],
)
def test_what_would_be_wrong_is_refused(name, message, ranks):
    assert all(message in results[name] for results in ranks)
