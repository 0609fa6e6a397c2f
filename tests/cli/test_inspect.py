import json
import shutil
from pathlib import Path

import pytest
import yaml

from tests.support import labelled, pairs, prompts, rated, reward_modeling


@pytest.fixture
def inspect(litpost, model_folder):
    """Of a model whose weights are not there."""
    shutil.copytree(model_folder, "model", ignore=shutil.ignore_patterns("*.safetensors"))

    def run(rows, *arguments, kind="SFT"):
        Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        role = "backbone" if kind == "RewardModeling" else "actor"
        litpost("inspect", f"--model={kind}", f"--model.{role}=model", "--data.train=rows.jsonl", *arguments)

    return run


def test_it_shows_trained_tokens_lengths_and_every_refused_row(inspect, capsys):
    rows = [{"prompt": "[red]Q[/]\x1b[2J", "completion": "A" * count} for count in (1, 2, 3, 90, 99)] + [
        {"oops": 1}
    ] * 2
    with pytest.raises(SystemExit, match=r"The run would not start\. rows\.jsonl, line 6"):
        inspect(rows, "--data.max_length=100", "--rows=2")
    shown = capsys.readouterr().out
    assert (
        "user\n[red]Q[/]\\x1b[2J<|im_end|>\n<|im_start|>assistant\n⟦AA<|im_end|>⟧" in shown
        and "⟦AAA" not in shown
    )
    assert [line.split(":")[1][-1] for line in shown.splitlines() if line.startswith("Refused")] == list(
        "4567"
    )
    assert (
        "3 of 7 rows can be used" in shown
        and "median 36, longest 132" in shown
        and f"34 to 43      {'#' * 40} 3" in shown
    )
    assert not list(Path().glob("runs"))


@pytest.mark.parametrize(
    ("kind", "rows", "arguments", "expected"),
    [
        ("DPO", pairs, ["--model.lora=true"], "⟦no<|im_end|>⟧"),
        ("KTO", labelled, ["--model.chat_template=plain"], "Assistant:\n⟦no<|im_end|>⟧"),
        ("RewardModeling", rated, [], "assistant\nno<|im_end|>"),
        (
            "PPO",
            prompts,
            ["--model.graders+=ExactMatch", "--model.graders.column=level"],
            "Task 0<|im_end|>\n<|im_start|>assistant\n",
        ),
    ],
)
def test_it_works_for_every_kind_of_row(inspect, capsys, kind, rows, arguments, expected):
    inspect(rows(), *arguments, "--data.validation=rows.jsonl", kind=kind)
    shown = capsys.readouterr().out
    assert shown.count(expected) >= 2 and "validation: rows.jsonl" in shown and "Refused" not in shown


def test_a_reward_model_among_the_graders_needs_no_weights_either(inspect, capsys):
    reward_modeling().export("judge")
    Path("judge/model.safetensors").unlink()
    inspect(prompts(), "--model.graders+=RewardModel", "--model.graders.model=judge", kind="GRPO")
    assert "5 of 5 rows can be used" in capsys.readouterr().out


def test_an_untidy_config_with_a_mixture_and_a_split_trains(litpost, model_folder):
    Path("a.csv").write_text("Question;Answer\n" + "".join(f"Q{index};007\n" for index in range(20)))
    Path("b.jsonl").write_text("".join(json.dumps({"text": f"b{index}"}) + "\n" for index in range(20)))
    text = f"""
model: {{class_path: SFT, init_args: {{actor: {model_folder}, lr: 1e-5}}}}

data:
  validation_fraction: 0.3
  train:
    - {{path: a.csv, weight: 3, columns: {{prompt: Question, completion: Answer}}}}
    - {{path: b.jsonl, weight: 1}}
trainer: {{max_steps: 1, default_root_dir: out}}
"""
    Path("my.yaml").write_bytes(("\ufeff" + text.replace("\n", "\r\n")).encode())
    litpost("fit", "--config", "my.yaml")
    saved = yaml.safe_load(Path("out/config.yaml").read_text())
    assert saved["model"]["init_args"]["lr"] == 1e-5 and saved["data"]["train"][0]["weight"] == 3
    litpost("fit", "--config", "out/config.yaml", "--trainer.max_steps=2")
    assert Path("out/checkpoints/step_000002.ckpt").exists()
