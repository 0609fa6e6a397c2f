import math

import pytest
import torch
from torch._dynamo.utils import counters

from litpost import UsageError
from litpost.cluster.strategies import ShardedStrategy
from litpost.models import LanguageModel, head
from tests.models.test_language_model import assert_matches_plain, random_rows
from tests.processes import on_ranks
from tests.sampling.test_sampler import DEVICES
from tests.support import PLAIN_SGD, assert_runs_agree, dpo, fit, pairs, ppo, prompts, sft, uneven_chats
from tests.tiny import tiny_model


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    torch.compiler.reset()
    counters.clear()


@pytest.mark.parametrize("device", DEVICES)
def test_one_compilation_serves_all_lengths_and_matches_plain_transformers(device, monkeypatch):
    monkeypatch.setattr(head, "_SLICE_ON_CPU", 1)
    model = tiny_model("gemma2", vocab_size=900).to(device)
    runner = LanguageModel(model, torch.float32, compile_layers=True)
    assert_matches_plain(model, runner, random_rows([5, 9], shared=3), temperature=0.7)
    assert (graphs := counters["stats"]["unique_graphs"])
    assert_matches_plain(model, runner, random_rows([20, 2, 7], shared=11), temperature=0.7)
    assert counters["stats"]["unique_graphs"] == graphs


@pytest.mark.parametrize("device", DEVICES)
def test_in_half_precision_the_first_dpo_loss_is_ln_2_and_it_learns(device):
    module = dpo(compile_layers=True, lr=1e-3)
    losses = fit(module, pairs(), 6, precision="bf16-mixed", accelerator=device).series("train/loss")
    assert losses[0] == pytest.approx(math.log(2), abs=1e-6)
    assert losses[-1] < 0.9 * losses[0]


def test_ppo_with_lora_and_recomputed_layers_runs_as_it_does_uncompiled():
    options = {"lora": {"r": 2}, "activation_checkpointing": True, "entropy_bonus": 0.1, "critic_warmup": 0}
    assert_runs_agree(
        *(fit(ppo(compile_layers=each, **options, **PLAIN_SGD), prompts(), 2) for each in (True, False))
    )


def test_routers_are_heard_after_the_critic_has_run_without_them():
    options = {"router_loss": 0.5, "critic_warmup": 1, "kl_beta": 0} | PLAIN_SGD
    assert_runs_agree(
        *(fit(ppo("mixtral", compile_layers=each, **options), prompts(), 2) for each in (True, False))
    )


def on_two_ranks():
    return [
        fit(
            sft(compile_layers=True, micro_batch_tokens=70, **PLAIN_SGD),
            uneven_chats(),
            strategy=each,
            devices=2,
        )
        for each in ("ddp", ShardedStrategy())
    ]


def test_two_ranks_run_as_one_does_uncompiled():
    for run in on_ranks(2, on_two_ranks)[0]:
        assert_runs_agree(run, fit(sft(**PLAIN_SGD), uneven_chats()))


def patched():
    model = tiny_model()
    model.model.layers[0].forward = model.model.layers[0].forward
    return model


@pytest.mark.filterwarnings("ignore:.*slower padded route")
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"architecture": "lfm2"}, "padded route"),
        ({"dropout": True}, "dropout"),
        ({"actor": patched()}, "replaced"),
    ],
)
def test_what_cannot_be_compiled_is_refused(options, reason):
    with pytest.raises(UsageError, match=f"compile_layers cannot apply.*{reason}"):
        fit(sft(compile_layers=True, **options), uneven_chats())
