"""TokenCounter and StopEarly."""

import logging

import lightning as L
import pytest

from litpost import UsageError, history
from litpost.callbacks import Evaluate, StopEarly, TokenCounter
from litpost.callbacks.triggers import Monitor
from litpost.tracking import CSV
from tests.processes import on_ranks
from tests.runs import STEPS, names_in, run, run_until
from tests.support import PLAIN_SGD, fit, grpo, odd_levels_only, pairs, prompts, sft, uneven_chats
from tests.tiny import tiny_tokenizer

NAMES = ["sft", "dpo", "kto", "reward", "grpo", "ppo", "episodes"]


def counted(name, **settings):
    run(name, callbacks=[counter := TokenCounter()], options=PLAIN_SGD, **settings)
    return counter.totals


def lengths(prompt, reply):
    """Of a ChatML exchange: what precedes the reply, and the reply with its terminator."""
    encode = tiny_tokenizer().encode
    return len(encode(f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n")), len(
        encode(reply)
    ) + 1


@pytest.mark.parametrize("name", ["sft", "dpo", "reward"])
def test_supervised_counts_are_those_of_the_text(name):
    rows = pairs(5)
    sides = ["chosen"] if name == "sft" else ["chosen", "rejected"]
    prompt, replies = map(
        sum, zip(*(lengths(row["prompt"], row[side]) for row in rows for side in sides), strict=True)
    )
    if name == "sft":
        rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
    totals = counted(name, steps=4, data={"train": rows})  # Two epochs.
    if name == "reward":  # It reads the line break after the reply too, and all that it reads is trained.
        assert totals == {"prompt": 0, "generated": 0, "trained": 2 * (prompt + replies + 10)}
    else:
        assert totals == {"prompt": 2 * prompt, "generated": 0, "trained": 2 * replies}


def test_sampled_counts_include_resampling_and_every_pass():
    module, counter = grpo(graders=[odd_levels_only], resampling_rounds=1), TokenCounter()
    samples = [each for rollout in fit(module, prompts(4), 2, [counter]).rollouts for each in rollout]
    assert len(samples) == 2 * 2 * 16
    assert counter.totals["generated"] == sum(len(each.sampler_log_probs) for each in samples)
    assert counter.totals["prompt"] == sum(lengths(each.messages[0]["content"], "")[0] for each in samples)
    assert 0 < counter.totals["trained"] < counter.totals["generated"]
    fit(grpo(passes=3), prompts(4), 2, [counter])
    assert counter.totals["trained"] == 3 * counter.totals["generated"]


def test_a_count_too_large_for_fp32_is_logged_exactly():
    class Far(TokenCounter):
        def on_train_start(self, *_):
            self.totals["trained"] = 2**40 + 1

    fit(sft(), uneven_chats(), 1, [counter := Far()], logger=CSV(), log_every_n_steps=1)
    assert history(".")["tokens/trained"][1] == counter.totals["trained"] > 2**40 + 1


class ByRank(L.Callback):
    """A reward that would stop the second rank sooner than the first."""

    def on_validation_epoch_end(self, trainer, module):
        self.log("val/score", [0.1, 0.2, 0.2, 0.2, 0.2][trainer.global_step - 1] * (trainer.global_rank == 0))


def on_two():
    ranks = {"devices": 2, "strategy": "ddp"}
    for name in NAMES:
        run_until(2, name, name, callbacks=[TokenCounter()], options=PLAIN_SGD, **ranks)
    totals = {name: counted(name, folder=name, **ranks) for name in NAMES}
    stopped = run(
        folder="stopped",
        callbacks=[ByRank(), StopEarly("val/score", patience=2, mode="max")],
        data={"validation": uneven_chats(2)},
        val_check_interval=1,
        **ranks,
    )
    spent = run(folder="spent", callbacks=[TokenCounter(totals["sft"]["trained"] // 2)], **ranks)
    return totals, len(stopped.metrics), len(spent.metrics)


def test_two_resumed_ranks_count_as_one_does_and_stop_together():
    first, second = on_ranks(2, on_two)
    totals = {name: counted(name, folder=f"alone/{name}") for name in NAMES}
    spent = run(folder="alone/spent", callbacks=[TokenCounter(totals["sft"]["trained"] // 2)])
    assert first == second == (totals, 4, len(spent.metrics))
    assert 1 < len(spent.metrics) < STEPS


def test_a_spent_budget_ends_the_run_until_it_is_raised(caplog):
    def totals(folder, budget=None):
        run(folder=folder, callbacks=[TokenCounter(budget)], logger=CSV(), log_every_n_steps=1)
        return history(folder)["tokens/trained"].astype(int).tolist()

    whole = totals("whole")
    assert totals("run", whole[1]) == whole[:2]
    with caplog.at_level(logging.INFO):
        assert totals("run", whole[1]) == whole[:2]
    assert "stopped early at step 2. Give it more steps or tokens" in caplog.text
    assert totals("run", whole[2] + 1) == whole[:4]


class Values(L.Callback):
    def __init__(self, name, values):
        self.name, self.values = name, values

    def on_validation_epoch_end(self, trainer, module):
        self.log(self.name, self.values[trainer.global_step - 1])


def judged(name, values, runner=run, **options):
    callbacks = [Values(name, values), StopEarly(name, **options)]
    settings = {"data": {"validation": uneven_chats(2)}, "val_check_interval": 1}
    return runner(steps=len(values), callbacks=callbacks, **settings)


NAN = float("nan")


@pytest.mark.parametrize(
    ("name", "values", "options", "steps"),
    [
        ("val/reward", [1, 2, 2, 1, 3, 4], {"patience": 2}, 4),
        ("val/reward", [1, 0, 2, 1, 3, 4], {"patience": 2}, 6),
        ("val/reward", [1, 1.05, 1.09, 2], {"patience": 2, "min_delta": 0.1}, 3),
        ("val/reward", [1, NAN, NAN, 2], {"patience": 2}, 3),
        ("val/reward", [0, 0, 0, 0, 0, 0.9, 1], {"target": 0.9}, 6),
        ("val/other/loss", [3, 2, 2, 3, 1], {"patience": 2}, 4),
        ("val/other/loss", [3, 2, 1, 0], {"target": 1.5}, 3),
    ],
)
def test_a_run_stops_when_its_metric_says_so(name, values, options, steps):
    assert len(judged(name, list(map(float, values)), **options).metrics) == steps


def test_patience_is_not_renewed_by_a_resume():
    values = [1.0, 2.0, 2.0, 2.0, 2.0, 2.0, 2.0]
    judged("val/reward", values, lambda **settings: run_until(4, **settings))
    assert judged("val/reward", values).module.trainer.global_step == 5


def test_a_stopped_run_has_its_last_step_logged_and_new_patience_with_more_steps():
    def last_logged(steps):
        callbacks = [Evaluate(1), StopEarly(patience=2, min_delta=9), StopEarly(target=0)]
        run(steps=steps, callbacks=callbacks, data={"validation": uneven_chats(2)}, logger=CSV())
        return history("run")["train/loss"].dropna().index.tolist()

    assert last_logged(20) == [3] and last_logged(30) == [3, 5]


def test_a_metric_that_is_not_there_costs_no_step():
    with pytest.raises(UsageError, match="no metric 'val/reward'"):
        run(callbacks=[StopEarly("val/reward")], data={"validation": uneven_chats(2)})
    assert names_in("run/checkpoints") == ["step_000002.ckpt"]


def test_a_training_metric_is_judged_by_its_mean_also_across_a_resume():
    losses = run(folder="whole", steps=12).series("train/loss")
    means = [sum(losses[start : start + 3]) / 3 for start in range(0, 12, 3)]
    assert means[0] > means[1] > means[2]
    run_until(7, steps=12, callbacks=[StopEarly(target=means[2] + 1e-5, every_n_train_steps=3)])
    stopped = run(steps=12, callbacks=[StopEarly(target=means[2] + 1e-5, every_n_train_steps=3)])
    assert stopped.module.trainer.global_step == 9


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("train/loss", "min"),
        ("val/environment/success", "max"),
        ("val/eval/pass_at_4", "max"),
        ("val/reward/loss", "max"),
        ("val/stages/loss/reward", "max"),
    ],
)
def test_which_way_is_better_is_known(name, mode):
    assert Monitor(name, None).mode == mode


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (lambda: StopEarly("val/loss"), "no validation data"),
        (lambda: StopEarly("train/reward"), "no metric 'train/reward'.*train/loss"),
        (lambda: StopEarly("train/failed/reward"), "low or high"),
        (lambda: StopEarly(patience=0), "patience must be"),
        (lambda: TokenCounter(10, "generated"), "SFT generates nothing"),
    ],
)
def test_mistakes_are_named(callback, message):
    with pytest.raises(UsageError, match=message):
        run(callbacks=[callback()])
