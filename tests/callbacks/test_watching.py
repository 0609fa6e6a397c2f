"""Evaluate, GenerateSamples, RolloutLog and HardwareMonitor."""

import io
import itertools
import json
import random
import time
from pathlib import Path
from statistics import fmean, pstdev
from types import SimpleNamespace

import psutil
import pynvml
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import EMAWeightAveraging
from lightning.pytorch.strategies import ModelParallelStrategy
from rich.console import Console

from litpost import ChatData, Evaluator, UsageError, history
from litpost.callbacks import Evaluate, GenerateSamples, HardwareMonitor, RolloutLog, RunCheckpoint, StopEarly
from litpost.callbacks.rollouts import show
from litpost.rollout import Trajectory
from litpost.rollout.scoring import pass_at
from litpost.tracking import CSV
from tests.processes import on_ranks
from tests.runs import ALGORITHMS, AtStep, names_in, run, run_until
from tests.support import chat, fit, low_ids, prompts, sft, uneven_chats
from tests.tiny import tiny_model, tiny_tokenizer

WRITERS = ["sft", "dpo", "kto", "grpo", "ppo", "episodes", "sft-dropout"]


def logged(name="sft", folder="run", runner=run, **settings):
    data = {"validation": ALGORITHMS[name][1](3)} | settings.pop("data", {})
    settings = {"logger": CSV(), "log_every_n_steps": 1, "check_val_every_n_epoch": 100} | settings
    return runner(name, folder, data=data, **settings)


def steps_of(name, folder="run"):
    return history(folder)[name].dropna().index.tolist()


def records(kind, step, folder="run"):
    lines = Path(folder, "rollouts", kind, f"step_{step:06}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


@pytest.mark.parametrize(
    ("options", "settings", "steps"),
    [
        ({}, {}, [0, 5]),
        ({"at_start": False}, {}, [5]),
        ({"every_n_train_steps": 3}, {}, [0, 3, 5]),
        ({"every_fraction": 0.4}, {}, [0, 2, 4, 5]),
        ({"every_n_train_steps": 3}, {"check_val_every_n_epoch": 1}, [0, 2, 3, 4, 5]),
        ({"every_n_train_steps": 3}, {"val_check_interval": "00:01:00:00"}, [0, 3, 5]),
    ],
)
def test_validation_comes_before_the_first_update_and_after_the_last(options, settings, steps):
    logged(callbacks=[Evaluate(**options)], **settings)
    assert steps_of("val/loss") == steps
    assert steps_of("train/loss") == [1, 2, 3, 4, 5]


def test_the_first_validation_is_of_the_untrained_model_and_is_nobodys_best():
    settings = {"data": {"validation": uneven_chats(5), "batch_size": 5}, "options": {"lr": 5.0}}
    trained = logged(callbacks=[Evaluate()], saver=RunCheckpoint(monitor="val/loss"), **settings)
    before, after = history("run")["val/loss"].dropna()
    assert before == pytest.approx(trained.series("train/loss")[0]) and before < after
    assert names_in("run/checkpoints/best") == ["step_000005.ckpt"]


def test_a_run_that_stops_early_is_validated_at_its_end():
    logged(callbacks=[Evaluate(), StopEarly("train/loss", target=100, every_n_train_steps=3)])
    assert steps_of("val/loss") == [0, 3]


def out_after_the_start(completions, trainer_state):
    return [1 / (not trainer_state.global_step)] * len(completions)


@pytest.mark.parametrize("name", ["sft", "grpo"])
def test_an_outage_in_the_last_validation_loses_no_step(name):
    options = {"graders": [out_after_the_start]}
    given = (
        {"options": options, "callbacks": [Evaluate()]}
        if name == "grpo"
        else {"callbacks": [Evaluate(max_new_tokens=2, **options)]}
    )
    with pytest.warns(UserWarning, match="A call failed for 3 of 3 samples"):
        logged(name, steps=1, **given)
    assert history("run")["val/failed" if name == "grpo" else "val/eval/failed"].tolist() == [0, 1]
    assert names_in("run/checkpoints") == ["step_000001.ckpt"]


def test_an_evaluation_has_the_weights_and_the_rows_of_its_validation():
    callbacks = [Evaluate(2, temperature=0.0), EMAWeightAveraging(decay=0.999)]
    logged(
        "grpo",
        options={"lr": 0.1},
        callbacks=callbacks,
        data={"validation_batch_size": 2},
        limit_val_batches=1,
    )
    frame = history("run")
    assert frame["val/eval/reward"].dropna().tolist() == pytest.approx(frame["val/reward"].dropna().tolist())
    assert len(records("eval", 4)) == 2


def test_a_prompt_too_long_to_sample_after_is_named_or_skipped():
    rows = [*uneven_chats(2), {"messages": chat("Hi", "Yes", "x" * 900, "y")}]
    with pytest.raises(
        UsageError, match="Evaluate cannot sample, with max_new_tokens=256: validation data, row 3"
    ):
        logged(callbacks=[Evaluate(graders=[low_ids])], data={"validation": rows})
    with pytest.warns(UserWarning, match="1 of 3 rows were skipped"):
        logged(
            callbacks=[Evaluate(graders=[low_ids])],
            data={"validation": rows, "long_rows": "truncate"},
            steps=1,
        )
    assert len(records("eval", 1)) == 2


def noisy(completions, **_):
    """Uses every global generator."""
    return [random.random() + float(torch.rand(())) for _ in completions]


def watchers(name):
    sampling = {"graders": [low_ids], "samples": 2, "max_new_tokens": 5}
    found = [Evaluate(2, **sampling), GenerateSamples(max_new_tokens=5, every_n_train_steps=3)]
    return found + [RolloutLog(2, console=False)] * (ALGORITHMS[name][1] is prompts)


def outputs(folder):
    """All that does not depend on the clock."""
    frame = history(folder).filter(regex="^(?!.*second)")
    files = {str(path.relative_to(folder)): path.read_text() for path in Path(folder).rglob("*.jsonl")}
    return frame, files


@pytest.mark.parametrize("name", WRITERS)
def test_watching_changes_no_weight_and_a_resume_changes_nothing_seen(name):
    plain = logged(name, "plain")
    assert torch.equal(logged(name, "whole", callbacks=watchers(name)).weights, plain.weights)
    for step in (1, 2, 3):
        logged(
            name,
            runner=lambda *args, step=step, **more: run_until(step, *args, **more),
            callbacks=watchers(name),
        )
    logged(name, callbacks=watchers(name))
    (frame, files), (expected, expected_files) = outputs("run"), outputs("whole")
    assert frame.sort_index(axis=1).equals(expected.sort_index(axis=1)) and files == expected_files
    assert steps_of("val/eval/pass_at_2") == [0, 2, 4, 5] and steps_of("samples/tokens") == [0, 3, 5]


def test_an_evaluation_leaves_the_global_generators_to_training():
    def weights(folder, callbacks):
        random.seed(0)
        options = {"actor": tiny_model(), "graders": [noisy]}
        torch.manual_seed(0)
        return logged("grpo", folder, options=options, callbacks=callbacks).weights

    watched = weights("watched", [Evaluate(1, samples=2), GenerateSamples(every_n_train_steps=1)])
    assert torch.equal(watched, weights("plain", []))


def on_two():
    for name, strategy in itertools.product(("sft", "episodes"), ("ddp", "fsdp2")):
        ranks = {"devices": 2, "strategy": "ddp" if strategy == "ddp" else ModelParallelStrategy()}
        callbacks = [*watchers(name), HardwareMonitor(0.01)]
        logged(name, f"{name}-{strategy}", options={"lr": 0}, callbacks=callbacks, **ranks)


def test_two_ranks_see_what_one_does():
    on_ranks(2, on_two)
    for name in ("sft", "episodes"):
        logged(name, name, options={"lr": 0}, callbacks=watchers(name))
        expected, expected_files = outputs(name)
        for strategy in ("ddp", "fsdp2"):
            frame, files = outputs(f"{name}-{strategy}")
            assert files == expected_files and frame["hardware/node0/memory_gb"].max() > 0
            found = frame[expected.columns].to_numpy()
            assert found == pytest.approx(expected.to_numpy(), rel=1e-4, abs=1e-5, nan_ok=True)


@given(st.integers(1, 8).flatmap(lambda n: st.tuples(st.just(n), st.integers(0, n), st.integers(1, n))))
def test_pass_at_k_is_the_share_of_subsets_with_a_pass(sizes):
    samples, passed, k = sizes
    subsets = itertools.combinations(range(samples), k)
    assert pass_at(k, samples, passed) == pytest.approx(fmean(min(each) < passed for each in subsets))


def test_an_evaluation_in_training_is_that_of_the_evaluator():
    options = {
        "graders": [low_ids],
        "samples": 6,
        "max_new_tokens": 5,
        "temperature": 1.0,
        "pass_reward": 0.7,
    }
    logged(callbacks=[Evaluate(name="low", **options)], steps=1)
    rows = [{"prompt": row["messages"][:1]} for row in uneven_chats(3)]
    expected = Evaluator(ChatData(validation=rows), precision="32-true", **options)(
        tiny_model(), tiny_tokenizer()
    )
    passes = [[each.reward >= 0.7 for each in expected.trajectories if each.row == row] for row in range(3)]
    found = history("run").loc[0]
    assert found["val/low/reward"] == pytest.approx(expected.metrics["reward"])
    assert 0 < found["val/low/pass_at_1"] == pytest.approx(fmean(map(fmean, passes)))
    assert found["val/low/pass_at_6"] == pytest.approx(fmean(map(any, passes)))
    assert found["val/low/pass_at_1"] < found["val/low/pass_at_2"] < found["val/low/pass_at_4"]


@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_graders_get_the_reply_that_a_row_ends_with(name):
    seen = []
    rows = [{"messages" if name == "sft" else "chosen": chat("Hi", "Hello"), "rejected": chat("Hi", "Go")}]
    grader = lambda prompts, completion, **_: seen.append((prompts, completion)) or [1.0]  # noqa: E731
    logged(name, callbacks=[Evaluate(graders=[grader], max_new_tokens=2)], data={"validation": rows}, steps=1)
    assert seen == [([chat("Hi")], ["Hello"])] * 2


def test_samples_are_the_models_own_greedy_replies():
    asked = ["=1+1", [{"role": "system", "content": "Be brief."}, *chat("Hi")]]
    module = logged(callbacks=[GenerateSamples(asked, max_new_tokens=7)]).module
    for step, replies in ((0, sft().generate(asked, 7)), (5, module.generate(asked, 7))):
        kept = records("samples", step)
        assert [each["messages"][-1]["content"] for each in kept] == replies
        assert history("run")["samples/tokens_std"][step] == pstdev(each["tokens"] for each in kept)
    table = Path("run/logs/samples/table/step_000005.csv").read_text(encoding="utf-8")
    assert table.startswith("system,prompt,response,tokens\n,'=1+1,") and "\nBe brief.,Hi," in table


def test_samples_pass_over_rows_that_training_skips():
    rows = [{"messages": "broken"}, {"messages": chat("x" * 5000, "y")}, *uneven_chats(3)]
    data = {"validation": rows, "bad_rows": "skip", "long_rows": "skip"}
    with pytest.warns(UserWarning, match="kipp"):
        logged(callbacks=[GenerateSamples(count=2, max_new_tokens=2)], data=data, steps=1)
    assert [each["messages"][0]["content"] for each in records("samples", 0)] == ["Say 0", "Say 1"]


def test_rollouts_are_kept_as_they_were_trained_on(capsys):
    trained = logged(
        "episodes", callbacks=[RolloutLog(3)], check_val_every_n_epoch=2, data={"validation_batch_size": 2}
    )
    assert names_in("run/rollouts/train") == [f"step_00000{step}.jsonl" for step in (1, 3, 5)]
    for step in (1, 3, 5):
        expected = [(step, each.row, each.reward, each.messages) for each in trained.rollouts[step - 1]]
        assert [
            (each["step"], each["row"], each["reward"], each["messages"]) for each in records("train", step)
        ] == expected
    assert [each["row"] for each in records("val", 4)] == [0, 1, 2]
    assert fmean(each["reward"] for each in records("val", 4)) == pytest.approx(
        history("run")["val/reward"][4]
    )
    assert capsys.readouterr().out.count("Median: ") == 3


def test_the_console_shows_the_extremes_and_markup_stays_text():
    said = "[bold red]hi[/] [link=http://a]b[/link] :smile: \x1b[2J"
    samples = [
        Trajectory(0, index, chat("Go", f"{said} {reward}"), reward=reward)
        for index, reward in enumerate([1, 9, 5, 1, 7])
    ]
    show(samples, "Step 3", Console(file=(shown := io.StringIO()), width=200, force_terminal=True))
    text = shown.getvalue()
    assert "5 rewards, mean 4.6, from 1 to 9" in text and f"1 {'#' * 20} 2\n5 {'#' * 10} 1" in text
    assert text.index("Best: 9") < text.index("Median: 5") < text.index("Worst: 1")
    assert (
        text.count("[bold red]hi[/] [link=http://a]b[/link] :smile: \\x1b[2J") == 3 and "\x1b[2J" not in text
    )


def test_a_new_run_in_a_used_folder_keeps_what_the_last_one_saw():
    for steps in (3, 1):
        fit(
            sft(),
            uneven_chats(),
            steps,
            [GenerateSamples(max_new_tokens=2)],
            logger=CSV(),
            log_every_n_steps=1,
        )
    [earlier] = Path("rollouts").glob("samples-earlier-*")
    [metrics] = Path("logs").glob("metrics-earlier-*.csv")
    assert names_in(earlier)[-1] == "step_000003.jsonl" and "\n3," in metrics.read_text()
    assert names_in("rollouts/samples")[-1] == "step_000001.jsonl" and steps_of("train/loss", ".") == [1]


def monitored():
    logged(callbacks=[AtStep(2, lambda _: time.sleep(0.5)), HardwareMonitor(0.02)])
    return history("run")


def test_the_hosts_memory_is_watched():
    frame, total = monitored(), psutil.virtual_memory().total / 2**30
    assert frame["hardware/node0/memory_total_gb"][2] == total
    assert psutil.Process().memory_info().rss / 2**32 < frame["hardware/node0/memory_gb"][2] < total


def test_each_gpu_is_watched_as_far_as_its_driver_answers(monkeypatch):
    def use(gpu):
        if gpu:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(gpu=70)

    driver = {"Init": lambda: None, "DeviceGetCount": lambda: 2, "DeviceGetHandleByIndex": int}
    driver |= {
        "DeviceGetMemoryInfo": lambda gpu: SimpleNamespace(used=2**30 * (gpu + 1)),
        "DeviceGetUtilizationRates": use,
    }
    for name, function in driver.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", function)
    assert monitored().filter(like="gpu").loc[2].to_dict() == {
        "hardware/node0/gpu0/memory_gb": 1,
        "hardware/node0/gpu0/percent": 70,
        "hardware/node0/gpu1/memory_gb": 2,
    }


def test_a_monitor_that_fails_does_not_stop_training(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: 1 / 0)
    with pytest.warns(UserWarning, match="HardwareMonitor has stopped, and training goes on"):
        assert monitored()["train/loss"].count() == 5


@pytest.mark.parametrize(
    ("name", "callbacks", "message"),
    [
        ("sft", lambda: [RolloutLog()], "SFT samples nothing"),
        ("reward", lambda: [GenerateSamples()], "writes no text"),
        ("sft", lambda: [GenerateSamples([" "])], "cannot use a prompt: its prompt is empty"),
        ("sft", lambda: [GenerateSamples(["x" * 2000])], "and max_new_tokens leaves"),
        ("sft", lambda: [Evaluate(pass_reward=0.5)], "something to sample for"),
        ("sft", lambda: [GenerateSamples(), GenerateSamples()], "only one GenerateSamples"),
        ("sft", lambda: [Evaluate(samples=4)], "needs graders or an environment"),
        ("grpo", lambda: [Evaluate(samples=4), Evaluate(samples=2)], "a name of its own"),
        ("grpo", lambda: [Evaluate(samples=4, temperature=0)], "all alike"),
    ],
)
def test_mistakes_are_named(name, callbacks, message):
    with pytest.raises(UsageError, match=message):
        logged(name, callbacks=callbacks())
