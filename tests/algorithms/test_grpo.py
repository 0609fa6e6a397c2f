import math

import numpy as np
import pytest
import torch

from litpost import GRPO, ChatData, UsageError
from litpost.data.planning import minibatches
from litpost.graders import ExactMatch
from litpost.objectives import ClippedSurrogate, Constant
from litpost.seeding import Purpose, derive_seed
from tests.support import (
    PLAIN_SGD,
    assert_close_in_norm,
    chat,
    fit,
    flat,
    grpo,
    low_ids,
    plain_log_probs,
    prompts,
    trainer,
)
from tests.tiny import tiny_model, tiny_tokenizer


def test_minibatches_passes_clipping_and_kl_follow_the_formula():
    options = {"kl_beta": 0.3, "temperature": 0.7, "minibatch_size": 8, "passes": 2}
    module = grpo(
        policy_loss=ClippedSurrogate(0.1, 0.3), reference=tiny_model(seed=1), **options, **PLAIN_SGD
    )
    history = fit(module, prompts(5), steps=1, gradient_clip_val=0)

    [rollout], model, reference = history.rollouts, tiny_model(), tiny_model(seed=1)
    rewards = np.array([each.reward for each in rollout]).reshape(5, 4)
    advantages = (
        (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + 1e-4)
    ).flatten()
    with torch.no_grad():
        old, anchor = (
            [plain_log_probs(each, one.sequences[0], 0.7) for one in rollout] for each in (model, reference)
        )
    updates = [
        part
        for number in (0, 1)
        for part in minibatches(range(20), 8, derive_seed(Purpose.MINIBATCHES, 0, number))
    ]
    assert list(map(len, updates)) == [8, 8, 4] * 2
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for update, gradient in zip(updates, history.gradients, strict=True):
        terms = []
        for index in update:
            new = plain_log_probs(model, rollout[index].sequences[0], 0.7)
            ratio, gap = (new - old[index]).exp(), anchor[index] - new
            gain = torch.min(ratio * advantages[index], ratio.clamp(0.9, 1.3) * advantages[index])
            terms.append(0.3 * (gap.exp() - gap - 1) * ratio - gain)
        optimizer.zero_grad()
        losses.append(torch.cat(terms).mean())
        losses[-1].backward()
        assert_close_in_norm(gradient, flat(weight.grad for weight in model.parameters()), 1e-4)
        optimizer.step()
    assert history.series("train/loss") == pytest.approx([torch.stack(losses).mean().item()], rel=1e-4)
    assert history.series("train/clipped")[0] > 0.05


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
@pytest.mark.filterwarnings("ignore:.*slower padded route")
def test_it_learns(architecture):
    module = grpo(architecture, group_size=8, max_new_tokens=4, lr=3e-3, schedule=Constant())
    rewards = fit(module, prompts(4), steps=60).series("train/reward")
    assert np.mean(rewards[:3]) < 0.65 and np.mean(rewards[-3:]) > 0.95


class Ratios(ClippedSurrogate):
    def __call__(self, actions):
        self.seen = [*getattr(self, "seen", []), (actions.log_probs.detach(), actions.old_log_probs)]
        return super().__call__(actions)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_with_dropout_in_the_config_the_first_kl_is_zero_and_the_first_ratio_one(precision):
    actor = tiny_model("gpt2", resid_pdrop=0.5, attn_pdrop=0.5, embd_pdrop=0.5).train()
    module = grpo(actor=actor, kl_beta=0.1, passes=2, lr=0, policy_loss=Ratios(), micro_batch_tokens=60)
    assert fit(module, prompts(), steps=1, precision=precision).series("train/kl") == [0]
    assert all(torch.equal(new, old) for new, old in module.policy_loss.seen)


def test_the_sampler_and_the_trainer_agree_at_a_temperature():
    module = grpo(temperature=0.6, top_k=30, policy_loss=Ratios(), micro_batch_tokens=1, kl_beta=0.1)
    [rollout] = fit(module, prompts(), steps=1).rollouts
    trained = torch.cat([new for new, _ in module.policy_loss.seen]).sort().values
    sampled = torch.tensor(np.concatenate([each.sampler_log_probs for each in rollout])).sort().values
    torch.testing.assert_close(trained, sampled, atol=1e-4, rtol=0)


def test_every_declared_stop_id_is_trained_and_is_not_a_truncation():
    actor = tiny_model()
    actor.generation_config.eos_token_id = stops = list(range(0, 256, 4))
    history = fit(grpo(actor=actor, stop_ids=None, max_new_tokens=4), prompts(), steps=1)
    sequences = [each.sequences[0] for each in history.rollouts[0]]
    assert all(each.trained[-1] and not set(each.ids[each.trained][:-1]) & set(stops) for each in sequences)
    cut_off = np.mean([each.ids[-1] not in [*stops, 259] for each in sequences])
    assert 0 < cut_off < 0.6
    assert history.series("train/truncated") == pytest.approx([cut_off])


def test_flat_groups_are_not_computed_but_stay_in_the_denominator():
    def first_row_only(completion_ids, level, **_):
        return [
            score if each == 0 else 0.2 for score, each in zip(low_ids(completion_ids), level, strict=True)
        ]

    module = grpo(graders=[first_row_only], policy_loss=Ratios())
    mixed, alone = fit(module, prompts(4), steps=1), fit(grpo(), prompts(1), steps=1)
    tokens = [sum(each.sampled_tokens for each in history.rollouts[0]) for history in (mixed, alone)]
    assert sum(len(new) for new, _ in module.policy_loss.seen) == tokens[1]
    assert_close_in_norm(mixed.gradients[0] * tokens[0], alone.gradients[0] * tokens[1], 1e-5)
    assert mixed.series("train/flat_groups") == [0.75]


def test_unscored_samples_are_counted_and_move_nothing():
    def one_unscored(completions, **_):
        return [1, None, 1, 1] * (len(completions) // 4)

    history = fit(grpo(graders=[one_unscored], **PLAIN_SGD), prompts(), steps=2)
    assert history.series("train/unscored") == history.series("train/unscored/one_unscored") == [0.25] * 2
    assert history.series("train/reward") == [1, 1]
    assert len(history.gradients) == 2 and torch.equal(history.weights, flat(tiny_model().parameters()))


def test_a_step_with_no_score_does_not_report_the_previous_steps_reward():
    def only_at_first(completions, trainer_state, **_):
        return [None if trainer_state.global_step else 1.0] * len(completions)

    with pytest.warns(UserWarning, match="Nothing scored"):
        first, second = fit(grpo(graders=[only_at_first]), prompts(), steps=2).series("train/reward")
    assert first == 1 and math.isnan(second)


@pytest.mark.parametrize("prompt", ["Hi", chat("Hi")], ids=["string", "messages"])
def test_graders_get_trls_keywords(prompt):
    calls = []

    def spy(log_metric, log_extra, **keywords):
        calls.append(keywords)
        log_metric("seen", 3)
        log_extra("note", ["a", "b"])
        return [0.0, 1.0]

    module = grpo(graders=[spy], group_size=2, stop_ids=None)
    history = fit(module, ChatData([{"q": prompt, "answer": 7}], columns={"prompt": "q"}), steps=2)
    keywords = calls[1]
    assert set(keywords) == {"prompts", "completions", "completion_ids", "trainer_state", "answer"}
    assert (keywords["prompts"], keywords["answer"]) == ([prompt] * 2, [7, 7])
    texts = tiny_tokenizer().batch_decode(keywords["completion_ids"], skip_special_tokens=True)
    assert keywords["completions"] == (
        texts if prompt == "Hi" else [[{"role": "assistant", "content": text}] for text in texts]
    )
    assert (keywords["trainer_state"].global_step, keywords["trainer_state"].max_steps) == (1, 2)
    assert history.series("train/graders/seen") == [3, 3]
    assert [each.extras for each in history.rollouts[0]] == [{"note": "a"}, {"note": "b"}]


def test_validation_grades_one_greedy_reply_to_each_prompt():
    module = grpo(graders=[ExactMatch()], stop_ids=None)
    asked = [row["prompt"] for row in prompts(4)]
    answers = [*module.generate(asked[:3], max_new_tokens=10), "never said"]
    rows = [{"prompt": prompt, "answer": answer} for prompt, answer in zip(asked, answers, strict=True)]
    [metrics] = trainer().validate(module, ChatData(validation=rows, validation_batch_size=3), verbose=False)
    assert metrics["val/reward"] == metrics["val/reward/ExactMatch"] == 0.75


def test_the_seed_decides_the_samples(monkeypatch):
    first, again = (fit(grpo(lr=0), prompts(1), steps=2).sampled_ids for _ in range(2))
    monkeypatch.setenv("PL_GLOBAL_SEED", "1")
    assert first == again != fit(grpo(lr=0), prompts(1), steps=2).sampled_ids
    assert first[0] != first[1]


def test_there_is_no_reference_without_a_kl_term():
    assert grpo().reference is None


def test_a_prompt_must_leave_room_for_its_completion():
    module = grpo(actor=tiny_model("gpt2", n_positions=40), max_new_tokens=20)
    with pytest.raises(UsageError, match="row 1: it has 25 tokens, over the limit of 20"):
        fit(module, prompts(1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_size": 1}, "at least 2"),
        ({"temperature": 0}, "temperature must be above 0"),
        ({"dropout": True}, "dropout cannot apply"),
        ({"reference": "other"}, "reference cannot apply"),
        ({"graders": []}, "Nothing would give a reward"),
        ({"grader_weights": [1, 2]}, "one finite number for each"),
        ({"stop_strings": "END"}, "list of strings"),
        ({"stop_ids": [9999]}, "stop_ids must be"),
    ],
)
def test_options_that_cannot_apply_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        GRPO(tiny_model(), tokenizer=tiny_tokenizer(), **{"graders": [low_ids]} | options)


def test_a_metric_that_a_step_does_not_log_is_not_repeated_from_the_step_before():
    def logs_once(completion_ids, trainer_state, log_metric):
        if trainer_state.global_step == 0:
            log_metric("once", 5)
        return low_ids(completion_ids)

    first, second = fit(grpo(graders=[logs_once]), prompts(), steps=2).series("train/graders/once")
    assert first == 5 and math.isnan(second)
