import os
import re
import subprocess
import sys

from benchmarks import logging_cost


def test_every_contender_runs_every_task(model_folder, pytestconfig):
    sizes = ["--rounds=1", "--steps=1", "--rows=4", "--prompts=2", "--group-size=2", "--max-new-tokens=4"]
    data = pytestconfig.rootpath / "examples/chats.jsonl"
    result = subprocess.run(
        [sys.executable, "-m", "benchmarks", "--data", data, "--model", model_folder, *sizes],
        env=os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    _, _, *rows = [
        line.replace(" ", "").split("|")[1:-1] for line in result.stdout.splitlines() if "|" in line
    ]
    assert [tuple(row[:2]) for row in rows] == [
        *((task, name) for task in ("sft", "dpo", "reward", "grpo") for name in ("litpost", "trl", "plain")),
        *(("ppo", name) for name in ("litpost", "plain")),
        *(("sampling", name) for name in ("litpost", "litpost_lora", "plain")),
        *(("episodes", name) for name in ("litpost", "plain")),
    ]
    assert all(row[4].endswith("x") == (row[1] != "litpost") for row in rows)


def test_the_cost_of_logging_is_a_share_of_the_step(model_folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", f"--model.actor={model_folder}", "--trainer.max_steps=3"])
    monkeypatch.setattr(sys, "path", [*sys.path])
    logging_cost.main()
    assert 0 < float(re.search(r"s step: ([\d.]+)%", capsys.readouterr().out)[1]) < 100
