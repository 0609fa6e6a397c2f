import re
import sys
from pathlib import Path

from transformers import AutoModelForCausalLM

from examples import one_word
from tests.tiny import VOCABULARY


def test_the_demos_questions_are_distinct_and_hold_their_answers():
    rows = one_word.make_rows(500, seed=0)
    facts = [row["prompt"][-1]["content"].partition(".")[0] for row in rows]
    assert len(set(facts)) == 500
    assert all(row["answer"] in re.findall(r"\w+", fact) for row, fact in zip(rows, facts, strict=True))


def test_the_demo_runs_and_leaves_a_model(model_folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["one_word.py", "--actor", model_folder, "--steps", "2"])
    one_word.main()
    assert re.search(r"accuracy: \d\.\d\d before, \d\.\d\d after", capsys.readouterr().out)
    assert AutoModelForCausalLM.from_pretrained("runs/exp_001/export").config.vocab_size == VOCABULARY
    assert "Before training" in Path("runs/exp_001/report.html").read_text(encoding="utf-8")
