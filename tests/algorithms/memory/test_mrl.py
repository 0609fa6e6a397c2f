import copy

import lightning as L
import numpy as np
import pytest
import torch

from litpost import ChatData, ReactiveChat, UsageError
from litpost.graders import ExactMatch
from tests.reactive import (
    as_tensor,
    aware,
    form,
    mrl,
    plain_distributions,
    plain_memory,
    reactive_model,
    reactive_tokenizer,
    recall_rows,
    sequences_of,
    uneven_rows,
)
from tests.support import (
    PLAIN_SGD,
    assert_close_in_norm,
    assert_runs_agree,
    fit,
    gradient_of,
    trainer,
)


class Episodes(L.Callback):
    """Each step's episodes, and the models as each update found them."""

    def __init__(self):
        self.played, self.validated, self.models = [], [], []

    def on_episodes(self, trainer, module, episodes):
        (self.played if trainer.training else self.validated).append(episodes)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.models.append(copy.deepcopy((module.actor, module.critic)))


def watched(module, data=None, steps=1, **settings):
    history = fit(module, data or uneven_rows(), steps, [seen := Episodes()], **settings)
    return history, seen


def replayed(actor, critic, episode, temperature):
    """For each turn, from the ids that were sampled: log-probabilities, entropies and the value."""
    before, memory = (
        episode.row.sequences[0].ids,
        None if episode.inherited is None else episode.inherited[None],
    )
    for turn in episode.turns:
        [sequence], memory = turn.sequences, plain_memory(actor, [before], memory)
        everything, chosen = plain_distributions(actor, sequence, memory, temperature)
        state = as_tensor([*before, *sequence.ids[~sequence.trained]])
        yield (
            chosen,
            -(everything.exp() * everything).sum(1),
            critic(state, torch.ones_like(state).bool(), memory.detach())[0],
        )
        before = [*sequence.ids, *[form().ids["end"]] * int(sequence.ids[-1] != form().ids["end"])]


def expected_loss(episodes, old_models, models, temperature=1.0, reference=None):
    advantages, returns, old = [], [], []
    for episode in episodes:
        log_probs, _, values = zip(*replayed(*old_models, episode, temperature), strict=True)
        values, rewards = [*(each.item() for each in values), 0.0], [each.reward for each in episode.turns]
        for turn, (frozen, *_) in enumerate(
            replayed(reference, old_models[1], episode, temperature) if reference else ()
        ):
            rewards[turn] -= 0.3 * (log_probs[turn] - frozen).sum().item()
        errors = [reward + 0.9 * values[turn + 1] - values[turn] for turn, reward in enumerate(rewards)]
        own = [
            sum((0.9 * 0.8) ** later * each for later, each in enumerate(errors[turn:]))
            for turn in range(len(errors))
        ]
        advantages, returns, old = advantages + own, [*returns, *np.add(own, values[:-1])], [*old, *log_probs]
    advantages = (advantages - np.mean(advantages)) / np.std(advantages, ddof=1)
    log_probs, entropies, values = zip(
        *(each for episode in episodes for each in replayed(*models, episode, temperature)), strict=True
    )
    gains = []
    for new, before, advantage in zip(log_probs, old, advantages, strict=True):
        ratio = (new - before.detach()).exp()
        gains.append(torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage))
    value_loss = (torch.stack(values) - torch.tensor(returns).float()).square().mean()
    return -torch.cat(gains).mean() - 0.05 * torch.cat(entropies).mean() + value_loss


@pytest.mark.parametrize("options", [{}, {"temperature": 0.6, "memory_aware_critic": True}, {"kl_beta": 0.3}])
def test_every_update_has_the_gradient_of_ppo_over_whole_episodes(options):
    """Also with an inherited memory, in a second pass, and for the last episode."""
    settings = {
        "gamma": 0.9,
        "gae_lambda": 0.8,
        "entropy_bonus": 0.05,
        "passes": 2,
        "critic_lr": 0.1,
        "lr": 0.5,
    }
    history, seen = watched(mrl({"reset_probability": 0.5}, **PLAIN_SGD | settings | options), steps=2)
    assert {each.inherited is None for each in seen.played[1]} == {True, False}
    reference = reactive_model() if "kl_beta" in options else None
    for update, models in enumerate(seen.models):
        old = seen.models[update // 2 * 2]
        loss = expected_loss(seen.played[update // 2], old, models, options.get("temperature", 1), reference)
        assert_close_in_norm(history.gradients[update], gradient_of(loss, *models), 1e-4)
    assert max(history.series("train/clipped")) > 0


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_the_first_replay_ratio_is_1_and_the_sampler_agrees(precision):
    module, ratios = mrl({"reset_probability": 0.5}, actor=reactive_model(memory_norm="running"), lr=1e-2), []
    policy_term = module.policy_term
    module.policy_term = lambda actions: (
        ratios.append((actions.log_probs - actions.old_log_probs).exp()) or policy_term(actions)
    )
    history, _ = watched(module, steps=3, precision=precision)
    assert len(ratios) == 3 and torch.cat(ratios).unique().tolist() == [1]
    assert history.series("train/sampler_error") == pytest.approx(
        [1] * 3, abs=1e-5 if precision == "32-true" else 0.02
    )


def test_no_credit_crosses_the_end_of_an_episode():
    history, _ = watched(
        mrl({"interactions": 1}, graders=[lambda completions: [1.0] * len(completions)]), recall_rows(2)
    )
    assert history.series("train/return") == [1]


def test_gradients_reach_the_encoder_and_memory_attention():
    class Reached(L.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            self.missed = {
                name.split(".")[1] for name, each in module.actor.named_parameters() if not each.grad.any()
            }

    fit(mrl(entropy_bonus=0), uneven_rows(), 1, [reached := Reached()])
    assert reached.missed == {"transform", "head"}  # The encoder's head for masked tokens.


def test_the_budget_changes_no_result():
    def run(budget):
        return fit(
            mrl(
                {"reset_probability": 0.5}, micro_batch_tokens=budget, minibatch_size=2, passes=2, **PLAIN_SGD
            ),
            uneven_rows(),
        )

    assert_runs_agree(run(1), run(4096))


@pytest.mark.parametrize("is_forced", [False, True])
def test_the_models_own_answers_are_written_unless_the_teacher_forces(is_forced):
    _, seen = watched(
        mrl({"teacher_forcing": is_forced}), ChatData(rows := uneven_rows(), rows, shuffle=False)
    )
    for episodes, has_references in ((seen.played[0], is_forced), (seen.validated[0], False)):
        for row, episode in zip(rows, episodes, strict=True):
            sampled = [form().closed(each.sequences[0].ids).tolist() for each in episode.turns[:-1]]
            opening, *references = (each.ids.tolist() for each in sequences_of(row, 2))
            assert [each.tolist() for each in episode.written] == [
                opening,
                *(references if has_references else sampled),
            ]


def test_an_episode_inherits_the_last_memory_of_the_one_before_from_the_given_epoch():
    _, seen = watched(
        mrl({"reset_probability": 0, "random_resets_from": 2}, lr=0),
        ChatData(uneven_rows(), uneven_rows()),
        4,
    )
    assert [{each.inherited is None for each in step} for step in seen.played] == [{True}] * 2 + [{False}] * 2
    for before, after in zip(seen.played[2], seen.played[3], strict=True):
        torch.testing.assert_close(
            after.inherited[None], plain_memory(reactive_model(), before.written, before.inherited[None])
        )
    assert all(each.inherited is None and len(each.turns) == 3 for step in seen.validated for each in step)
    assert (
        len({str([each.messages for each in step]) for step in seen.validated}) == 1
    )  # Greedy, and always reset.


@pytest.mark.parametrize(
    ("strategy", "modes", "saved", "history"),
    [
        ("multi_step", ["standard"] * 4, [0, 1, 2, 3], [[], [0], [0, 1], [0, 1, 2]]),
        (
            "long_range",
            ["negative", "standard", "standard", "long_range"],
            [0, 1, 2, 0],
            [[], [], [1], [1, 2]],
        ),
    ],
)
def test_a_strategy_says_what_each_answer_should_recall(strategy, modes, saved, history):
    given = []
    [row] = recall_rows(1, hard=True)

    def grader(prompts, mode, saved_ids, history_ids, reference_ids, answer, topic):
        given.append(
            (len(prompts[0]), mode[0], saved_ids[0], history_ids[0], reference_ids[0], answer[0], topic[0])
        )
        return [0.0]

    watched(
        mrl({"strategy": strategy, "interactions": 4, "teacher_forcing": True}, graders=[grader]),
        [row | {"topic": "facts"}],
    )
    ids, answers = (
        [each.ids.tolist() for each in sequences_of(row)],
        [each["answer"] for each in row["interactions"]],
    )
    assert given == [
        (
            3 + 2 * turn,
            modes[turn],
            ids[saved[turn]],
            [ids[each] for each in history[turn]],
            ids[turn + 1][-2:],
            answers[turn],
            "facts",
        )
        for turn in range(4)
    ]


def test_the_default_reward_is_similarity():
    [metrics] = watched(mrl(graders=None))[0].metrics
    parts = metrics["train/reward/Similarity/bleu"], metrics["train/reward/Similarity/cosine"]
    assert 0 < metrics["train/reward"] == pytest.approx(sum(parts) / 2)


def test_an_unscored_turn_earns_nothing_and_a_failed_episode_is_left_out():
    def grader(completion_ids, recall, level):
        return [
            None if each is None else 1 / bool(number) for each, number in zip(recall, level, strict=True)
        ]

    rows = [row | {"level": index} for index, row in enumerate(recall_rows(3, hard=True))]
    with pytest.warns(UserWarning):
        history, seen = watched(module := mrl(graders=[grader], gamma=1, gae_lambda=1), rows)
    assert history.series("train/reward") == history.series("train/return") == [1]
    kept = [
        turn.sampled_tokens for each in seen.played[0] if each.row.columns["level"] for turn in each.turns
    ]
    assert module.token_counts["trained"] == sum(kept) and len(kept) == 6


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (
            lambda: mrl({}, {"name": "long", "interactions": 4}),
            "In the stage long: train data, row 3: it has 3 interactions",
        ),
        (lambda: mrl(graders=[ExactMatch("gold")]), "needs the column 'gold'"),
        (lambda: mrl(max_new_tokens=126), "over the limit of 128"),
        (lambda: mrl({"strategy": "single_step"}), "single_step plays one"),
        (lambda: mrl(critic="absent"), "Cannot load the ReactiveCritic"),
    ],
)
def test_mistakes_are_named_before_training(module, message):
    with pytest.raises(UsageError, match=message):
        fit(module(), uneven_rows(), callbacks=[seen := Episodes()])
    assert locals().get("seen", Episodes()).played == []


def test_it_learns_to_keep_a_memory_that_it_then_needs():
    actor, rows = (
        reactive_model(hidden_size=64, intermediate_size=128, slots=8, num_attention_heads=4),
        recall_rows(9600),
    )
    data = ChatData(rows, recall_rows(128, "validation"), batch_size=32, validation_batch_size=128)
    trainer(max_steps=400, limit_val_batches=0).fit(aware(actor, interactions=1, lr=1.5e-3), data)
    options = {
        "graders": [ExactMatch()],
        "max_new_tokens": 2,
        "stop_ids": None,
        "passes": 2,
        "ablations": True,
    }
    module = mrl({"train": rows[:1920], "epochs": 1}, actor=actor, lr=3e-4, **options)
    [before] = trainer().validate(module, data, verbose=False)
    trainer().fit(module, data)
    [after] = trainer().validate(module, data, verbose=False)
    assert after["val/reward"] > max(before["val/reward"] + 0.25, 0.8)
    assert max(after["val/reward_wiped"], after["val/reward_swapped"]) < 0.12
    talk = ReactiveChat(actor, reactive_tokenizer())
    assert [talk.say(each) for each in ("colour red animal owl city Oslo food jam", "which city")] == [
        "ok",
        "Oslo",
    ]
