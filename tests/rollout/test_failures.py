"""Environments that are slow, concurrent or broken."""

import asyncio
import math
import random
import sqlite3
import threading
import time

import numpy as np
import pytest
import torch

from litpost import UsageError
from litpost.environments import Environment, Step, Tools
from tests.support import Echo, env_grpo, fit, grpo, low_ids, ppo, prompts


class Meets(Environment):
    """Goes on only once all eight episodes are in a call at the same time."""

    def __init__(self, meeting):
        self.meeting = meeting

    def reset(self, row):
        self.connection = sqlite3.connect(":memory:")  # It works on one thread only.

    def step(self, message):
        self.meeting.wait(30)
        return Step(score=self.connection.execute("SELECT 1").fetchone()[0])

    def close(self):
        self.connection.close()


class MeetsLater(Environment):
    def __init__(self, meeting):
        self.meeting = meeting

    async def reset(self, row):
        return f"Level {row['level']}"

    async def step(self, message):
        await self.meeting.wait()
        return Step(score=1)


@pytest.mark.parametrize(("kind", "barrier"), [(Meets, threading.Barrier), (MeetsLater, asyncio.Barrier)])
def test_episodes_are_answered_concurrently(kind, barrier):
    meeting = barrier(8)
    history = fit(env_grpo(environment=lambda: kind(meeting), timeout=30), prompts(2), steps=1)
    assert history.series("train/reward") == [1] and history.series("train/failed") == [0]


class Dawdles(Echo):
    def step(self, message):
        time.sleep(random.SystemRandom().random() / 50)
        return super().step(message)


def test_when_an_answer_arrives_changes_nothing():
    found, expected = (
        fit(env_grpo(environment=each, lr=1e-2), prompts(), precision="bf16-mixed")
        for each in (Dawdles, Echo)
    )
    assert torch.equal(found.weights, expected.weights)


def flaky(how, log):
    class Flaky(Echo):
        def reset(self, row):
            log.append("opened")
            self.is_doomed, self.turns_left = row["level"] == 1, 2
            if self.is_doomed and how == "reset":
                raise OSError("no sandbox")

        def step(self, message):
            if self.is_doomed and self.turns_left == 1:
                while how == "spins":
                    pass
                threading.Event().wait(60 * (how == "blocks"))
                return {"text": "words", "nan": Step(score=math.nan), "role": Step([message])}[how]
            return super().step(message)

        def close(self):
            log.append("closed")

    return Flaky


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("reset", "OSError: no sandbox .*test_failures.py"),
        ("spins", "no answer within the deadline of 1 s"),
        ("blocks", "no answer within the deadline of 1 s"),
        ("text", "step must return a Step"),
        ("nan", "a score is a finite number"),
        ("role", "only user and tool messages"),
    ],
)
def test_a_failed_episode_is_counted_reported_closed_and_not_trained_on(how, message):
    log = []
    with pytest.warns(
        UserWarning, match=f"failed for 2 of 6 samples.*{message}.*sample 0 of the row .*Task 1"
    ):
        history = fit(
            env_grpo(environment=flaky(how, log), group_size=2, timeout=1, per_turn=True), prompts(3), steps=1
        )
    assert history.series("train/failed") == pytest.approx([1 / 3])
    assert [math.isnan(each.reward) for each in history.rollouts[0]] == [
        False,
        False,
        True,
        True,
        False,
        False,
    ]
    assert history.gradients[0].isfinite().all() and history.gradients[0].any()
    assert log == ["opened"] * 6 + ["closed"] * 6


def test_too_many_failures_stop_the_run_with_the_first_error():
    log = []
    with pytest.raises(UsageError, match=r"4 of 12 samples failed.*max_failures=0\.3.*OSError: no sandbox"):
        fit(ppo(environment=flaky("reset", log), max_failures=0.3), prompts(3) * 4)
    assert log.count("closed") == 12


def test_environments_are_closed_when_the_rollout_is_interrupted():
    log = []
    with pytest.raises(UsageError, match="must return a list"):
        fit(env_grpo(environment=flaky("", log), graders=[lambda: None], max_turns=1), prompts(1))
    assert log == ["opened"] * 4 + ["closed"] * 4


@pytest.mark.filterwarnings("ignore:A call failed")
def test_a_failed_sample_stays_out_of_its_groups_baseline():
    def fails_on_one(completion_ids):
        return [1 / (ids != doomed) for ids in completion_ids]

    [rollout] = fit(grpo(), prompts(1), steps=1).rollouts
    doomed = rollout[1].sequences[0].ids[rollout[1].sequences[0].trained].tolist()
    history = fit(
        grpo(graders=[fails_on_one, lambda completions: [5] * len(completions)]), prompts(1), steps=1
    )
    np.testing.assert_array_equal([each.reward for each in history.rollouts[0]], [6, np.nan, 6, 6])
    assert not history.gradients[0].any() and history.series("train/failed/fails_on_one") == [0.25]


@pytest.mark.filterwarnings("ignore:A call failed")
@pytest.mark.parametrize("per_turn", [False, True])
def test_with_a_failure_reward_failing_is_no_way_out(per_turn):
    class Trap(Environment):
        def __init__(self, price):
            self.price = price

        def step(self, message):
            return Step(score=float(self.price) if len(message["content"]) < 3 else 1)

    options = {"per_turn": per_turn, "max_failures": 1}
    found = fit(env_grpo(environment=Trap("a crash"), failure_reward=-2, **options), prompts(), steps=1)
    expected = fit(env_grpo(environment=Trap(-2), **options), prompts(), steps=1)
    assert found.series("train/failed")[0] > 0 and found.gradients[0].any()
    assert torch.equal(found.gradients[0], expected.gradients[0])


def test_each_grader_has_its_statistics():
    history = fit(env_grpo(graders=[low_ids], grader_weights=[2]), prompts(), steps=1)
    [metrics], [rollout] = history.metrics, history.rollouts
    scores = [each.grades["low_ids"] for each in rollout]
    for name, function in {"": np.mean, "_std": np.std, "_min": min, "_max": max}.items():
        assert metrics[f"train/reward{name}/low_ids"] == pytest.approx(function(scores))
    assert metrics["train/reward"] == pytest.approx(2 * np.mean(scores) + metrics["train/reward/environment"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_turns": 3}, "max_turns cannot apply"),
        ({"rerender_history": True}, "cannot apply without an environment"),
        ({"environment": "sql"}, "environment must be an Environment"),
        ({"environment": Echo, "max_turns": 0}, "max_turns must be"),
        ({"timeout": 0}, "timeout must be"),
        ({"max_failures": 5}, "max_failures must be"),
    ],
)
def test_a_mistake_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        grpo(**options)


def test_tools_alone_give_no_reward():
    def now() -> str:
        """The time."""

    with pytest.raises(UsageError, match="Nothing would give a reward"):
        env_grpo(environment=Tools([now]))
