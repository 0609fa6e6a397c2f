"""What a resume compares, and what it lets change."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from litpost import SFT, UsageError
from litpost.checkpoints.settings import described, differences, without_secrets
from litpost.graders import ExactMatch, Grader
from litpost.objectives import IPO, ClippedSurrogate, Cosine
from tests.runs import contents, run, run_until
from tests.support import PLAIN_SGD, low_ids, odd_levels_only, pairs, uneven_chats
from tests.tiny import CHATML, tiny_model, tiny_tokenizer


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("sft", {"options": {"lr": 0.5}}, "lr: was 0.01, is now 0.5"),
        ("sft", {"options": {"schedule": Cosine(floor=0.5)}}, "schedule.floor: was 0.1, is now 0.5"),
        (
            "sft",
            {"options": {"optimizer": partial(torch.optim.SGD)}},
            "optimizer: was the default AdamW, is now SGD",
        ),
        ("sft", {"options": {"actor": tiny_model(seed=1)}}, "the actor's starting weights: changed"),
        ("sft", {"options": {"actor": tiny_model("gpt2")}}, "the actor's starting weights: changed"),
        ("sft", {"options": {"lora": True}}, "lora: was off, is now on"),
        ("sft", {"options": {"tokenizer": tiny_tokenizer("." + CHATML)}}, "the chat template: changed"),
        ("sft", {"data": {"train": uneven_chats(5)[::-1]}}, "data.train: changed"),
        ("sft", {"data": {"train": uneven_chats(6)}}, "data.train: changed"),
        ("sft", {"data": {"validation": uneven_chats(2)}}, "data.validation: changed"),
        ("sft", {"data": {"batch_size": 2, "shuffle": False}}, "is now 2\n  data.shuffle: was True"),
        ("sft", {"precision": "bf16-mixed"}, "precision: was 32-true, is now bf16-mixed"),
        ("sft", {"gradient_clip_val": 0}, "gradient_clip_val: was 1.0, is now 0"),
        ("dpo", {"options": {"preference_loss": IPO()}}, "preference_loss: was Sigmoid, is now IPO"),
        ("dpo", {"options": {"reference": tiny_model(seed=1)}}, "the reference's weights: changed"),
        ("dpo-lora", {"options": {"lora": {"r": 1, "lora_alpha": 8}}}, "lora.lora_alpha: was 32, is now 8"),
        ("dpo-lora", {"options": {"actor": tiny_model(seed=1)}}, "the actor's frozen weights: changed"),
        (
            "sft",
            {"options": {"actor": tiny_model(rms_norm_eps=0.1)}},
            "config.rms_norm_eps: was 1e-06, is now 0.1",
        ),
        ("grpo", {"options": {"tokenizer": tiny_tokenizer(eos_token="</s>")}}, "the stop ids: changed"),
        (
            "grpo",
            {"options": {"graders": [odd_levels_only]}},
            "graders.0: was low_ids, is now odd_levels_only",
        ),
        ("grpo", {"options": {"graders": [low_ids] * 2}}, "graders: was a list of 1, is now a list of 2"),
        ("grpo", {"options": {"temperature": 0.5}}, "temperature: was 1.0, is now 0.5"),
        (
            "grpo",
            {"options": {"policy_loss": ClippedSurrogate(0.3)}},
            r"policy_loss\.\w+: was 0.2, is now 0.3",
        ),
        ("ppo", {"options": {"critic": tiny_model(seed=1)}}, "the critic's starting weights: changed"),
    ],
)
def test_a_difference_is_named_and_nothing_changes(name, change, message):
    run_until(1, name)
    before = contents("run")
    with pytest.raises(UsageError, match=message):
        run(name, **change)
    assert contents("run") == before


def test_another_algorithm_or_seed_is_named(monkeypatch):
    run_until(1, "dpo")
    with pytest.raises(UsageError, match="settings:\n  algorithm: was DPO, is now KTO\nRestore"):
        run("kto", data={"train": pairs(5)})
    monkeypatch.setenv("PL_GLOBAL_SEED", "1")
    with pytest.raises(UsageError, match="settings:\n  seed: was 0, is now 1\nRestore"):
        run("dpo")


def test_an_optimizers_own_options_are_compared():
    run_until(1, options={"optimizer": lambda weights, lr: torch.optim.SGD(weights, lr, momentum=0.9)})
    with pytest.raises(UsageError, match=r"optimizer\.momentum: was 0\.9, is now 0\.5"):
        run(options={"optimizer": lambda weights, lr: torch.optim.SGD(weights, lr, momentum=0.5)})


@pytest.mark.parametrize("name", ["sft", "grpo"])
def test_what_changes_only_memory_and_speed_may_change(name):
    unbroken = run(name, "unbroken", options=PLAIN_SGD)
    run_until(2, name, options=PLAIN_SGD)
    resumed = run(name, options=PLAIN_SGD | {"micro_batch_tokens": 1, "activation_checkpointing": True})
    torch.testing.assert_close(resumed.weights, unbroken.weights, atol=1e-6, rtol=0)


def test_the_same_things_in_another_form_are_no_difference(model_folder):
    run_until(2)
    lines = "".join(json.dumps(row, separators=(" ,", " : ")) + "\r\n\r\n" for row in uneven_chats(5))
    Path("moved.jsonl").write_text(lines, encoding="utf-8-sig", newline="")
    options = {"actor": model_folder, "tokenizer": None, "schedule": Cosine(), "weight_decay": 0}
    assert len(run(options=options, data={"train": "moved.jsonl"}, gradient_clip_val=1).metrics) == 3


class Judge(Grader):
    def __init__(self, url, api_key):
        self.url, self.api_key = url, api_key

    def __call__(self, completion_ids, **_):
        return low_ids(completion_ids)


def test_no_text_of_a_users_grader_is_stored_and_its_key_may_change():
    run_until(1, "grpo", options={"graders": [Judge("https://me:hush-1@judge.invalid", "hush-2")]})
    assert not any(b"hush-" in content for content, _ in contents("run").values())
    with pytest.raises(UsageError, match=r"graders\.0\.url: changed"):
        run("grpo", options={"graders": [Judge("https://other.invalid", "hush-2")]})
    assert run("grpo", options={"graders": [Judge("https://me:hush-1@judge.invalid", "new")]}).metrics


def test_credentials_are_told_from_tokens_of_text():
    secret = {"api_keys": ["a"], "X-Api-Key": "a", "accessToken": "a", "hf_token": "a", "client_secret": "a"}
    plain = {"end_token": "</a>", "secret_word": "plum", "token": 7, "max_new_tokens": 3}
    found = without_secrets(secret | plain | {"url": "https://me:pw@host/a@b"})
    assert found == dict.fromkeys(secret, "<not saved>") | plain | {"url": "https://host/a@b"}


def test_a_built_in_graders_options_are_shown():
    before, after = (described("grader", ExactMatch(column)) for column in ("a", "b"))
    assert differences(before, after) == ["grader.column: was a, is now b"]


values = st.recursive(
    st.none() | st.integers(2, 5) | st.sampled_from("ab"),
    lambda parts: st.lists(parts, max_size=22) | st.dictionaries(st.sampled_from("xy"), parts),
    max_leaves=25,
)


@given(values, values)
def test_plain_values_differ_exactly_when_they_are_unequal(first, second):
    assert bool(differences(described("option", first), described("option", second))) == (first != second)


def test_frozen_weights_are_left_out_and_come_from_the_starting_model():
    trained = run("dpo-lora").module
    saved = torch.load("run/checkpoints/step_000005.ckpt", weights_only=True)
    assert set(saved["state_dict"]) == {
        name for name, each in trained.named_parameters() if each.requires_grad
    }
    assert saved["litpost"]["format"] == 1


def test_load_from_checkpoint_checks_the_starting_model():
    trained, path = run(options={"lora": True}).module, "run/checkpoints/step_000005.ckpt"
    loaded = SFT.load_from_checkpoint(path, actor=tiny_model(), tokenizer=tiny_tokenizer(), lora=True)
    torch.testing.assert_close(loaded.state_dict(), trained.state_dict(), atol=0, rtol=0)
    with pytest.raises(UsageError, match="frozen weights"):
        SFT.load_from_checkpoint(path, actor=tiny_model(seed=1), tokenizer=tiny_tokenizer(), lora=True)


def test_a_later_format_is_refused_and_not_passed_over():
    run_until(2)
    path = "run/checkpoints/step_000002.ckpt"
    checkpoint = torch.load(path)
    checkpoint["litpost"]["format"] = 99
    torch.save(checkpoint, path)
    with pytest.raises(UsageError, match="has format 99"):
        run()
