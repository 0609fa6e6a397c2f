"""Warnings, the sampler's error, phases and running out of memory."""

import math
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import litpost
from litpost.sampling import drafts
from litpost.tracking import CSV
from litpost.tracking.diagnosis import WINDOW, problems
from tests.support import Echo, env_grpo, fit, grpo, low_ids, ppo, prompts, sft, uneven_chats


def warned(module, steps=WINDOW + 3, **settings):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        history = fit(module, prompts(2), steps, **settings)
    return history, [str(each.message) for each in caught if each.filename.startswith(litpost.__path__[0])]


def constant(completions, **_):
    return [0.25] * len(completions)


def test_a_run_that_cannot_learn_is_told_why_and_only_once():
    _, messages = warned(grpo(graders=[constant], stop_ids=None, max_new_tokens=2))
    assert len(messages) == 3
    for part in (
        "100% of groups had equal rewards",
        "of completions were cut off",
        "constant gave every sample 0.25",
    ):
        assert sum(part in each for each in messages) == 1


@pytest.mark.parametrize("module", [grpo, ppo, lambda: env_grpo(graders=[low_ids])])
def test_a_healthy_run_is_told_nothing(module):
    assert warned(module())[1] == []


def test_a_kl_that_runs_away_is_told_from_one_that_is_high_or_noisy():
    def found(values):
        return dict(problems([{"kl": each} for each in values[-WINDOW:]], values[0]))

    assert "risen from 0 to 0.85" in found([0.05 * step for step in range(20)])["kl"]
    assert "kl" in found([0.01 * 1.02**step for step in range(300)])
    assert (
        found([2.0] * 20) == found([1e-5 * 1.3**step for step in range(20)]) == found([math.nan] * 20) == {}
    )


@pytest.mark.parametrize(
    "module", [grpo, lambda: grpo(passes=2, lr=0.1, top_k=5), lambda: ppo(critic_warmup=0)]
)
def test_the_sampler_agrees_with_the_trainer(module):
    assert fit(module(), prompts(3), 2).series("train/sampler_error") == pytest.approx([1, 1], abs=1e-5)


def test_a_sampler_that_disagrees_is_measured_and_plotted(monkeypatch):
    def choose(*arguments, real=drafts.choose):
        tokens, log_probs = real(*arguments)
        return tokens, log_probs - 0.7 * (tokens % 2)

    monkeypatch.setattr(drafts, "choose", choose)
    history, messages = warned(module := grpo(), 2, logger=CSV())
    odd = [each.sequences[0].ids[each.sequences[0].trained] % 2 for each in history.rollouts[-1]]
    assert history.series("train/sampler_error")[-1] == pytest.approx(
        np.exp(0.7 * np.concatenate(odd)).mean()
    )
    error, sampled, trained = module.worst_disagreement()
    assert error == pytest.approx(max(np.exp(0.7 * each).mean() for each in odd), rel=1e-5)
    assert np.round((trained - sampled) / 0.7).tolist() in [each.tolist() for each in odd]
    [picture] = Path("logs/train/worst_sampler_error").iterdir()
    assert picture.name == "step_000001.png" and len(Image.open(picture).getcolors(10**6)) > 100
    assert len(messages) == 1 and "sampler's probabilities differ" in messages[0]


def test_time_goes_to_the_phase_that_spent_it(monkeypatch):
    """On a clock that moves only where the test says."""
    now = [0.0]
    monkeypatch.setattr("litpost.algorithms.phases.time", type("Time", (), {"perf_counter": lambda: now[0]}))

    def taking(seconds, function):
        return lambda *args, **more: now.append(now.pop() + seconds) or function(*args, **more)

    class Slow(Echo):
        def metrics(self):
            now[0] = 1000.0 + now[0] % 1000
            return {}

    module = env_grpo(
        environment=Slow(), graders=[taking(20, low_ids)], max_turns=1, max_new_tokens=1, kl_beta=0.1
    )
    monkeypatch.setattr("litpost.sampling.cached.extend", taking(1, drafts.extend))
    monkeypatch.setattr(
        torch.optim.AdamW, "step", lambda self, closure: taking(0.5, float)(closure().detach())
    )
    module.loss, module._read = taking(300, module.loss), taking(4000, module._read)
    [metrics] = fit(module, prompts(1), 1).metrics
    seconds = {
        name.removeprefix("train/seconds/"): each for name, each in metrics.items() if "seconds/" in name
    }
    assert seconds == {
        "sampling": 1,
        "environment": 1000,
        "grading": 20,
        "measuring": 4000,
        "planning": 0,
        "forward_backward": 300,
        "optimizer": 0.5,
        "step": 5321.5,
    }


def exhaust(*_, **__):
    torch.empty(2**50)


@pytest.mark.parametrize(
    ("build", "where", "advice"),
    [
        (sft, "litpost.SFT.loss", "Set micro_batch_tokens to 1024."),
        (
            lambda: sft(micro_batch_tokens=8),
            "litpost.SFT.loss",
            "would not help. Set activation_checkpointing: true.",
        ),
        (
            lambda: sft(micro_batch_tokens=8, activation_checkpointing=True),
            "litpost.SFT.loss",
            r"Limit rows to \d+ tokens",
        ),
        (sft, "litpost.algorithms.base.clip_gradients", "optimizer's state do not fit. Train with lora"),
        (grpo, "litpost.sampling.cached.extend", "set sampler_cache_gb to 1, and micro_batch_tokens to 1024"),
    ],
)
def test_running_out_of_memory_says_what_to_lower(build, where, advice, monkeypatch):
    monkeypatch.setattr(where, exhaust)
    with pytest.raises(RuntimeError, match=advice):
        fit(build(), prompts() if build is grpo else uneven_chats())
