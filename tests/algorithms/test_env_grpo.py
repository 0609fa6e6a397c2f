import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from litpost import ChatData
from litpost.environments import Environment, Step
from litpost.objectives import Constant, GroupRelative
from litpost.objectives.advantages import rewards_to_come
from tests.support import (
    Echo,
    assert_close_in_norm,
    env_grpo,
    fit,
    gradient_of,
    gspo,
    low_ids,
    plain_log_probs,
    ppo,
    prompts,
)
from tests.tiny import FORGETFUL, tiny_model, tiny_tokenizer


def standardised(values):
    return (values - values.mean()) / (values.std(ddof=1) + 1e-4)


@pytest.mark.parametrize("rerender", [False, True])
@pytest.mark.parametrize("per_turn", [False, True])
def test_the_gradient_is_the_formulas_on_sampled_tokens_only(per_turn, rerender):
    class EndsUnevenly(Echo):
        def step(self, message):
            self.turns_left -= message["content"] < "A"
            step = super().step(message)
            return Step(step.observation, step.score, self.turns_left <= 0)

    options = {"per_turn": per_turn, "rerender_history": rerender, "tokenizer": tiny_tokenizer(FORGETFUL)}
    history = fit(env_grpo(environment=EndsUnevenly, graders=[low_ids], **options), prompts(3), steps=1)
    [rollout], model, gains = history.rollouts, tiny_model(), []
    groups = [rollout[start : start + 4] for start in (0, 4, 8)]
    assert any(len({len(each.turn_lengths) for each in group}) > 1 for group in groups)
    for group in groups:
        for place, each in enumerate(group):
            log_probs = torch.cat([plain_log_probs(model, sequence) for sequence in each.sequences])
            for turn, part in enumerate(log_probs.split(each.turn_lengths)):
                going = {
                    other: sum(other.turn_scores[:turn]) for other in group if len(other.turn_scores) > turn
                }
                earlier = [per_turn * going.get(other, np.mean([*going.values()])) for other in group]
                gains.append(
                    part * standardised(np.array([other.reward for other in group]) - earlier)[place]
                )
    assert_close_in_norm(history.gradients[0], gradient_of(-torch.cat(gains).mean(), model), 1e-4)


@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from([0.0, 0.3, 1.0])), min_size=2, max_size=6))
def test_with_one_reward_at_the_end_every_turn_has_the_episodes_advantage(episodes):
    to_come = rewards_to_come([[0.0] * fillers + [reward] for fillers, reward in episodes], len(episodes))
    assert all(turn.tolist() == [[reward for _, reward in episodes]] for turn in to_come)


@given(st.lists(st.sampled_from([-1.0, -0.1, 0.0, 1.0]), min_size=1, max_size=4), st.integers(1, 4))
def test_more_turns_that_earn_nothing_are_neither_a_gain_nor_a_loss(rewards, fillers):
    to_come = rewards_to_come([rewards, rewards + [0.0] * fillers], 2)
    assert GroupRelative()(to_come[:, 0]).abs().max() < 1e-9


@pytest.mark.parametrize("filler", ["", " and a long tool output" * 3])
def test_ppos_returns_run_across_observations(filler):
    class Pays(Environment):
        turn = 0

        def step(self, message):
            self.turn += 1
            return Step(f"Next{filler}", 10.0**self.turn, done=self.turn == 3)

    module = ppo(environment=Pays, graders=None, kl_beta=0, gamma=0.9, max_new_tokens=2, stop_ids=None)
    history = fit(module, prompts(2), steps=1)
    returns = []
    for each in history.rollouts[0]:
        rewards = np.zeros(each.sampled_tokens)
        rewards[np.cumsum(each.turn_lengths) - 1] = [10, 100, 1000]
        returns += [rewards[start:] @ 0.9 ** np.arange(len(rewards) - start) for start in range(len(rewards))]
    assert history.series("train/return") == pytest.approx([np.mean(returns)])


class HighOrLow(Environment):
    """Three times it says A or B, at random, and wants ASCII or something else in reply."""

    def reset(self, row):
        self.turn, self.cues = 0, self.rng.choice(["A", "B"], 3)
        return str(self.cues[0])

    def step(self, message):
        is_right = message["content"].isascii() == (self.cues[self.turn] == "A")
        self.turn += 1
        return Step(str(self.cues[self.turn]) if self.turn < 3 else None, is_right / 3)


BARE = (
    "{% for message in messages %}{{ message.content }}"
    "{% if message.role == 'assistant' %}<|im_end|>{% endif %}{% endfor %}"
)


@pytest.mark.parametrize(
    "build",
    [
        env_grpo,
        lambda **options: env_grpo(per_turn=True, **options),
        lambda **options: gspo(graders=None, **options),
        lambda **options: ppo(graders=None, kl_beta=0, critic_warmup=0, gae_lambda=0.5, **options),
    ],
    ids=["per trajectory", "per turn", "gspo", "ppo"],
)
def test_it_learns_a_three_turn_game(build):
    options = {
        "tokenizer": tiny_tokenizer(BARE),
        "max_new_tokens": 1,
        "stop_ids": None,
        "lr": 1e-2,
        "schedule": Constant(),
    }
    module = build(environment=HighOrLow, **options)
    size = 8 if hasattr(module, "group_size") else 32
    rewards = fit(module, ChatData([{"game": number} for number in range(size)], batch_size=size), 40).series(
        "train/reward"
    )
    assert rewards[0] < 0.65 and np.mean(rewards[-5:]) > 0.9
