import json
import sys
from pathlib import Path

import pytest

from litpost import ReactiveChat, history
from litpost.data import recall
from litpost.models.reactive import __main__ as new_model
from tests.reactive import recall_rows

CONFIGS = Path(__file__).parents[2] / "configs/memory"


def run(main, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["", *map(str, arguments)])
        main()


def test_the_shipped_pipeline_runs_from_nothing_to_a_chat(litpost, capsys):
    run(recall.main, "data/recall", "--train=64", "--validation=8")
    run(
        new_model.main,
        "runs/memory/new",
        "data/recall/train.jsonl",
        "--config",
        CONFIGS / "model.yaml",
        "--hidden_size=16",
    )
    *supervised, reinforced = sorted(CONFIGS.glob("[0-9]*.yaml"))
    for config in supervised:
        litpost("fit", "--config", config, "--trainer.max_steps=2")
    litpost("fit", "--config", reinforced, "--trainer.val_check_interval=1")
    frame = history("runs/memory/mrl")
    assert frame["train/stage"].dropna().tolist() == [1, 1, 2, 2] and frame["val/reward_swapped"].count() == 5
    assert isinstance(ReactiveChat("runs/memory/mrl/stages/three/final").say("which city", 3), str)

    litpost("validate", "--config", "runs/memory/mrl/config.yaml", "--model.actor=runs/memory/mrl/export")
    assert "val/interactions/3/reward" in capsys.readouterr().out
    Path("asked.jsonl").write_text(json.dumps({"prompt": "which city", "answer": "Oslo"}))
    litpost(
        "evaluate",
        "runs/memory/mrl/export",
        "--data.validation=asked.jsonl",
        "--graders+=ExactMatch",
        "--max_new_tokens=2",
    )
    litpost("report", *Path("runs/memory").glob("[!n]*"))
    assert "reward/ExactMatch" in capsys.readouterr().out and Path("report.html").exists()


def test_a_new_model_needs_usable_rows_and_a_new_folder():
    Path("rows.jsonl").write_text('{"text": "red"}\n{"question": "red"}\n')
    with pytest.raises(SystemExit, match=r"rows.jsonl, line 2: it needs 'query'"):
        run(new_model.main, "new", "rows.jsonl")
    Path("rows.jsonl").write_text('{"text": "red"}\n')
    with pytest.raises(SystemExit, match="exists already"):
        run(new_model.main, ".", "rows.jsonl")


@pytest.mark.parametrize("hard", [False, True])
def test_the_recall_task_holds_its_facts_out_and_asks_for_the_latest(hard):
    train, validation = recall_rows(3000, hard=hard), recall_rows(300, "validation", hard)
    assert not {row["query"] for row in train} & {row["query"] for row in validation}
    for row in validation:
        said = row["query"].split() + [
            word
            for each in row["interactions"]
            if each["query"].startswith("now")
            for word in each["query"].split()[1:]
        ]
        facts = dict(zip(said[::2], said[1::2], strict=True))
        asked = [each for each in row["interactions"] if each["recall"]]
        assert len(said) == 8 + 2 * hard and len({each["query"] for each in asked}) == 3
        assert all(each["answer"] == each["recall"] == facts[each["query"].split()[1]] for each in asked)
