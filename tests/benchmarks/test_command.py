import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import chores, logging_cost, memory_turns, publish, suite
from benchmarks.__main__ import TASKS
from benchmarks.workload import load_rows

SIZES = ["--rounds=1", "--steps=1", "--rows=4", "--prompts=2", "--group-size=2", "--max-new-tokens=4"]
CHATS = str(publish.ROOT / "examples/chats.jsonl")


def timed(module, *arguments):
    """Each task and contender that ran."""
    result = subprocess.run(
        [sys.executable, "-m", module, *SIZES, "--save=found.jsonl", *arguments],
        env=os.environ | {"PYTHONPATH": str(publish.ROOT)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    found = [json.loads(line) for line in Path("found.jsonl").read_text().splitlines()]
    assert all(
        each["rates"][0] > 0 and f"| {each['task']} | {each['contender']} |" in result.stdout
        for each in found
    )
    return [(each["task"], each["contender"]) for each in found]


@pytest.mark.parametrize(
    ("contender", "tasks"),
    [("litpost", TASKS), ("plain", TASKS), ("trl", ("sft", "dpo", "kto", "reward", "grpo", "gspo"))],
)
def test_every_contender_runs_every_task(contender, tasks, model_folder):
    found = timed("benchmarks", "--data", CHATS, "--model", model_folder, "--contenders", contender)
    assert found == [(task, contender) for task in tasks]


def test_the_command_line_and_two_ranks_are_timed(model_folder):
    given = ["--data", CHATS, "--model", model_folder, "--tasks", "env_grpo"]
    found = timed("benchmarks", *given, "--contenders", "litpost_cli", "two_ranks")
    assert found == [("env_grpo", "litpost_cli"), ("env_grpo", "two_ranks")]


def test_the_cuda_command_builds_its_own_model_and_rows():
    assert timed("benchmarks.cuda", "--rehearse") == [("grpo", each) for each in ("litpost", "trl", "plain")]


def test_chores_are_timed(model_folder):
    found = chores.measure(model_folder, load_rows(CHATS, None, "train", {}, 0), False, "run")
    assert found["Validate on 64 rows"] > 0 and Path("run/extra.ckpt").exists()


def test_only_an_ordinary_decoders_memory_grows(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--turns=2", "--tokens=4", "--repeats=1"])
    memory_turns.main()
    reactive, ordinary = re.findall(r"MB \| ([\d.]+) \| ([\d.]+)", capsys.readouterr().out)
    assert reactive[0] == reactive[1] and float(ordinary[0]) < float(ordinary[1])


@pytest.mark.parametrize("page", publish.PAGES, ids=lambda page: page.name)
def test_the_published_tables_are_the_saved_results(page):
    text = page.read_text(encoding="utf-8")
    assert "<!-- results:" in text and text == publish.rewritten(page)


def test_the_cost_of_logging_is_a_share_of_the_step(model_folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", f"--model.actor={model_folder}", "--trainer.max_steps=3"])
    monkeypatch.setattr(sys, "path", [*sys.path])
    logging_cost.main()
    assert 0 < float(re.search(r"s step: ([\d.]+)%", capsys.readouterr().out)[1]) < 100


def test_each_saved_result_has_the_precision_that_its_table_names():
    results, _ = publish.read()
    for name, tasks in results.items():
        precision = "fp32" if name in dict(suite.WITHOUT_BF16) else "bf16-mixed"
        assert all(precision in each["machine"] for found in tasks.values() for each in found.values()), name
