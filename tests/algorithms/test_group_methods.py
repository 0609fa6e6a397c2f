"""GSPO, RLOO, Dr. GRPO, CISPO and DAPO."""

import numpy as np
import pytest
import torch
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer
from trl.rewards import get_soft_overlong_punishment

from litpost import ChatData, UsageError
from litpost.objectives import (
    CISPO,
    ClippedSurrogate,
    CompletionMean,
    Constant,
    FixedLengthMean,
    GroupRelative,
    LeaveOneOut,
    Overlong,
    SequenceSurrogate,
)
from tests.peer import SETTINGS, assert_same_gradients, train_peer
from tests.support import (
    PLAIN_SGD,
    assert_close_in_norm,
    chat,
    fit,
    gradient_of,
    grpo,
    gspo,
    low_ids,
    odd_levels_only,
    plain_log_probs,
    prompts,
)
from tests.tiny import tiny_model

ROWS = [{"prompt": chat(row["prompt"])} for row in prompts(3)]
RLOO = {"advantages": LeaveOneOut(), "policy_loss": SequenceSurrogate(0.2, length_normalised=False)}
DR_GRPO = {"advantages": GroupRelative(scale=False), "averaging": FixedLengthMean()}
PEER = SETTINGS | {
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 3,
    "num_generations": 4,
    "max_completion_length": 10,
    "temperature": 0.7,
    "shuffle_dataset": False,
}
CLIPS = {"epsilon": 0.1, "epsilon_high": 0.3}


def some_unscored(completion_ids, **_):
    return [None if ids[0] % 5 == 0 else float(ids[0] % 3) for ids in completion_ids]


def sampled(history):
    sequences = [each.sequences[0] for each in history.rollouts[0]]
    return [each.ids[~each.trained].tolist() for each in sequences], [
        each.ids[each.trained].tolist() for each in sequences
    ]


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize(
    ("ours", "theirs", "passes"),
    [
        ({}, {}, 1),
        ({"policy_loss": ClippedSurrogate(**CLIPS), "kl_beta": 0.2}, CLIPS | {"beta": 0.2}, 3),
        ({"averaging": CompletionMean(), "kl_beta": 0.2}, {"loss_type": "grpo", "beta": 0.2}, 3),
        (
            {"policy_loss": SequenceSurrogate(**CLIPS)},
            CLIPS | {"loss_type": "grpo", "importance_sampling_level": "sequence"},
            3,
        ),
        (DR_GRPO, {"loss_type": "dr_grpo", "scale_rewards": "none"}, 3),
        ({"policy_loss": CISPO(1.2)}, {"loss_type": "cispo", "epsilon_high": 1.2}, 3),
    ],
    ids=["default", "kl", "completion-mean", "gspo", "dr-grpo", "cispo"],
)
def test_losses_and_gradients_equal_trls_on_the_same_samples(ours, theirs, passes, model_folder):
    graders, weights = [low_ids, some_unscored], [1.0, 0.5]
    module = grpo(
        graders=graders, grader_weights=weights, passes=passes, temperature=0.7, **ours, **PLAIN_SGD
    )
    history = fit(module, ROWS, steps=1, gradient_clip_val=0)
    prompt_ids, completion_ids = sampled(history)
    gradients, logged = train_peer(
        GRPOTrainer,
        ROWS,
        model=model_folder,
        reward_funcs=graders,
        args=GRPOConfig(max_steps=passes, num_iterations=passes, reward_weights=weights, **PEER | theirs),
        rollout_func=lambda *_: {
            "prompt_ids": prompt_ids,
            "completion_ids": completion_ids,
            "logprobs": None,
        },
    )
    assert_same_gradients(history, gradients)
    assert history.series("train/loss") == pytest.approx(
        [np.mean([each["loss"] for each in logged])], abs=1e-5
    )
    assert history.series("train/reward") == pytest.approx([logged[0]["reward"]], abs=1e-5)
    assert (history.series("train/clipped")[0] > 0) == (passes > 1)


def test_rloo_equals_trls_on_the_same_samples(model_folder):
    module = grpo(
        reference=tiny_model(seed=1),
        kl_beta=0.05,
        kl_in_reward=True,
        passes=2,
        temperature=0.7,
        **RLOO,
        **PLAIN_SGD,
    )
    history = fit(module, ROWS, steps=1, gradient_clip_val=0)

    class Replay(RLOOTrainer):
        def __init__(self, **arguments):
            super().__init__(**arguments)
            self.ref_model.load_state_dict(tiny_model(seed=1).state_dict())

        def _generate_single_turn(self, *_, **__):
            return sampled(history)[1]

    config = RLOOConfig(max_steps=2, num_iterations=2, beta=0.05, **PEER)
    gradients, _ = train_peer(Replay, ROWS, model=model_folder, reward_funcs=[low_ids], args=config)
    assert_same_gradients(history, gradients)


def rloo_loss(new, old, rewards, reference):
    rewards = rewards - 0.3 * torch.stack(
        [(one - other).sum() for one, other in zip(old, reference, strict=True)]
    ).view(3, 4)
    advantages = (rewards - (rewards.sum(1, keepdim=True) - rewards) / 3).flatten()
    ratios = torch.stack([(one - other).sum().exp() for one, other in zip(new, old, strict=True)])
    return -torch.min(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).mean()


def standardised(rewards):
    return ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()


def gspo_loss(new, old, rewards, _):
    ratios = torch.stack(
        [(one.sum() - other.sum()).exp() ** (1 / len(one)) for one, other in zip(new, old, strict=True)]
    )
    advantages = standardised(rewards)
    return -torch.min(ratios * advantages, ratios.clamp(0.99, 1.01) * advantages).mean()


def dr_grpo_loss(new, old, rewards, _):
    total = 0
    for one, other, advantage in zip(
        new, old, (rewards - rewards.mean(1, keepdim=True)).flatten(), strict=True
    ):
        ratio = (one - other).exp()
        total -= torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).sum()
    return total / (12 * 10)


def cispo_loss(new, old, rewards, _):
    parts = zip(new, old, standardised(rewards), strict=True)
    return -torch.cat(
        [(one - other).exp().clamp(max=1.1).detach() * gain * one for one, other, gain in parts]
    ).mean()


@pytest.mark.parametrize(
    ("build", "options", "formula"),
    [
        (gspo, {}, gspo_loss),
        (grpo, RLOO | {"kl_beta": 0.3, "kl_in_reward": True, "reference": tiny_model(seed=1)}, rloo_loss),
        (grpo, DR_GRPO, dr_grpo_loss),
        (grpo, {"policy_loss": CISPO(1.1)}, cispo_loss),
    ],
    ids=["gspo", "rloo", "dr-grpo", "cispo"],
)
def test_two_passes_on_unequal_lengths_follow_the_paper(build, options, formula):
    history = fit(build(passes=2, **options, **PLAIN_SGD | {"lr": 0.01}), ROWS, steps=1, gradient_clip_val=0)
    [rollout], model = history.rollouts, tiny_model()
    assert len({each.sampled_tokens for each in rollout}) > 3
    rewards = torch.tensor([each.reward for each in rollout]).view(3, 4)
    with torch.no_grad():
        old, reference = (
            [plain_log_probs(each, one.sequences[0]) for one in rollout]
            for each in (model, tiny_model(seed=1))
        )
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.01), []
    for gradient in history.gradients:
        losses.append(
            formula([plain_log_probs(model, each.sequences[0]) for each in rollout], old, rewards, reference)
        )
        optimizer.zero_grad()
        losses[-1].backward(retain_graph=True)
        assert_close_in_norm(gradient, gradient_of(losses[-1], model), 1e-4)
        optimizer.step()
    assert history.series("train/loss") == pytest.approx([torch.stack(losses).mean().item()], abs=1e-5)


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (gspo, {"minibatch_size": 16}),
        (grpo, RLOO | {"kl_beta": 0.001, "kl_in_reward": True}),
        (grpo, DR_GRPO),
        (grpo, {"policy_loss": CISPO(), "minibatch_size": 16}),
        (
            grpo,
            {
                "policy_loss": ClippedSurrogate(0.2, 0.28),
                "resampling_rounds": 1,
                "overlong": Overlong(0.01, 2),
            },
        ),
    ],
    ids=["gspo", "rloo", "dr-grpo", "cispo", "dapo"],
)
def test_it_learns(build, options):
    module = build(group_size=8, max_new_tokens=4, lr=3e-3, schedule=Constant(), **options)
    rewards = fit(module, prompts(4), steps=60).series("train/reward")
    assert np.mean(rewards[:3]) < 0.65 and np.mean(rewards[-3:]) > 0.9


def test_resampling_replaces_flat_groups_in_order_and_moves_no_cursor():
    def run(rounds):
        seen = []

        def spy(completion_ids, level, trainer_state):
            seen.append((trainer_state.global_step, level[::4]))
            return odd_levels_only(completion_ids, level)

        module = grpo(graders=[spy], resampling_rounds=rounds, **PLAIN_SGD)
        return fit(module, ChatData(prompts(12), batch_size=4, shuffle=False), gradient_clip_val=0), seen

    history, seen = run(5)
    firsts = [next(levels for step, levels in seen if step == number) for number in range(3)]
    assert firsts == [levels for _, levels in run(0)[1]] and seen == run(5)[1]
    assert history.series("train/flat_groups_kept") == [0, 0, 0]
    assert all(0 < share < 1 for share in history.series("train/flat_groups"))

    levels = [level for step, drawn in seen if step == 0 for level in drawn]
    trajectories = [each for rollout in history.rollouts for each in rollout]
    kept = [trajectories[4 * place : 4 * place + 4] for place, level in enumerate(levels) if level % 2][:4]
    advantages, model = (
        standardised(torch.tensor([[each.reward for each in group] for group in kept])),
        tiny_model(),
    )
    members = [each for group in kept for each in group]
    gains = [
        plain_log_probs(model, each.sequences[0]) * gain
        for each, gain in zip(members, advantages, strict=True)
    ]
    assert_close_in_norm(history.gradients[0], gradient_of(-torch.cat(gains).mean(), model), 1e-4)


def test_resampling_ends_when_every_group_is_flat():
    history = fit(
        grpo(graders=[lambda completions: [0.2] * len(completions)], resampling_rounds=3), prompts(), steps=1
    )
    assert len({str(ids) for ids in history.sampled_ids}) == 4
    names = ("resampling_rounds", "flat_groups", "flat_groups_kept")
    assert [history.series(f"train/{name}") for name in names] == [[3], [1], [1]]
    assert not history.gradients[0].any()


@pytest.mark.parametrize("train_truncated", [True, False])
def test_long_completions_lose_reward_and_cut_off_ones_can_be_left_out(train_truncated):
    module = grpo(overlong=Overlong(ramp=6, train_truncated=train_truncated), **PLAIN_SGD)
    history, model = fit(module, ROWS, steps=1, gradient_clip_val=0), tiny_model()
    [rollout] = history.rollouts
    penalties = torch.tensor(get_soft_overlong_punishment(10, 6)(completion_ids=sampled(history)[1]))
    assert len(set(penalties.tolist())) > 2 and 0 < history.series("train/truncated")[0] < 1
    advantages = standardised((torch.tensor([each.reward for each in rollout]) + penalties).view(3, 4))
    gains = [
        plain_log_probs(model, each.sequences[0]) * gain
        for each, gain in zip(rollout, advantages, strict=True)
        if each.finished or train_truncated
    ]
    assert_close_in_norm(history.gradients[0], gradient_of(-torch.cat(gains).mean(), model), 1e-4)
    assert history.series("train/overlong_penalty") == pytest.approx([-penalties.mean().item()])


def test_a_step_whose_completions_are_all_left_out_moves_nothing():
    module = grpo(stop_ids=None, max_new_tokens=1, overlong=Overlong(train_truncated=False), kl_beta=0.1)
    history = fit(module, prompts(1), steps=1)
    assert history.series("train/truncated") == [1] and not history.gradients[0].any()


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (grpo, {"kl_in_reward": True}, "kl_in_reward cannot apply"),
        (grpo, {"resampling_rounds": -1}, "resampling_rounds must be"),
        (grpo, {"overlong": Overlong(ramp=11)}, "longer than max_new_tokens"),
        (gspo, {"policy_loss": CISPO()}, "must be a SequenceSurrogate"),
    ],
)
def test_options_that_cannot_apply_are_refused(build, options, message):
    with pytest.raises(UsageError, match=message):
        build(**options)
