import json
import sys
from pathlib import Path

import pytest

from litpost.environments.sql.__main__ import main as write_sql_data
from tests.cli.test_commands import scalars
from tests.environments.test_tools import tokenizer_of
from tests.tiny import tiny_model

ROOT = Path(__file__).parents[2]
TOOLS = "tests.environments.test_tools"


def table(capsys):
    lines = [
        line.strip("| ").split("|") for line in capsys.readouterr().out.splitlines() if line.startswith("| ")
    ]
    return {line[0].strip(): [cell.strip() for cell in line[1:]] for line in lines}


def test_a_training_config_gives_what_validation_does(litpost, config, model_folder, capsys):
    Path("mine.py").write_text(
        "def length(completions):\n    return [len(each.encode()) for each in completions]\n"
    )
    config.write_text(
        config.read_text().replace("data:", "      - mine.length\ndata:\n  validation: rows.jsonl")
    )
    litpost("fit", "--config", config, "--model.lr=0.05")
    litpost("evaluate", "--config", config, model_folder, "out/export", "--output=episodes.jsonl")
    shown = table(capsys)
    assert float(shown["reward/length"][1]) == pytest.approx(
        scalars("out")["val/reward/length"][-1], abs=1e-3
    )
    assert shown["reward/length"][0] != shown["reward/length"][1] and shown["episodes"] == ["6", "6"]
    records = [json.loads(line) for line in Path("episodes.jsonl").read_text().splitlines()]
    assert [each["row"] for each in records] == [*range(6)] * 2
    assert "does not match" in records[0]["grades"]["NumericAnswer"]["reasoning"]
    with pytest.raises(SystemExit, match="exists already"):
        litpost("evaluate", "--config", config, model_folder, "--output=episodes.jsonl")


def test_the_sql_recipe_runs_and_is_compared_with_its_baselines(litpost, model_folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["sql", "data/sql", "--train=8", "--validation=4", "--demonstrations=8"])
    write_sql_data()
    first, second = sorted(ROOT.glob("configs/sql/*.yaml"))
    litpost("fit", "--config", first, f"--model.actor={model_folder}")
    litpost(
        "fit", "--config", second, "--trainer.max_steps=1", "--model.max_new_tokens=4", "--model.group_size=2"
    )
    assert scalars("runs/sql/agent")["val/environment/success"] == [0]
    litpost("evaluate", "--config", second, "--max_new_tokens=4", "oracle", "runs/sql/agent/export")
    assert table(capsys)["environment/success"] == ["1", "0"]


def test_a_crashing_episode_is_recorded_and_the_rest_go_on(litpost, config, model_folder, capsys):
    Path("picky.py").write_text("def grade(answer):\n    return [1 / int(each[-1]) for each in answer]\n")
    options = [
        "--data.train=rows.jsonl",
        "--data.columns={prompt: question}",
        "--max_new_tokens=2",
        "--graders+=picky.grade",
    ]
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        litpost("evaluate", model_folder, *options, "--limit=4", "--samples=2", "--temperature=1")
    shown = table(capsys)
    assert (shown["episodes"], shown["failed"], shown["reward"]) == (["8"], ["0.25"], ["0.611"])
    with pytest.warns(UserWarning), pytest.raises(SystemExit, match="Every sample failed"):
        litpost("evaluate", model_folder, *options, "--limit=1")


def test_a_config_can_name_judges_and_combinations(litpost, config, model_folder, capsys):
    Path("own.yaml").write_text(f"""
data: {{train: rows.jsonl, columns: {{prompt: question}}}}
max_new_tokens: 2
grader_weights: [1, 0]
graders:
  - class_path: Combined
    init_args:
      graders:
        - {{class_path: Regex, init_args: {{pattern: ""}}}}
        - {{class_path: Length, init_args: {{least: 9}}}}
  - class_path: BinaryJudge
    init_args:
      criterion: It is right.
      model: {{class_path: LocalModel, init_args: {{model: {model_folder}, max_new_tokens: 2}}}}
""")
    with pytest.warns(UserWarning, match="could not be read"):
        litpost("evaluate", "--config=own.yaml", model_folder)
    shown = table(capsys)
    assert (shown["reward"], shown["reward/Combined/Regex"], shown["failed/BinaryJudge"]) == (
        ["0.5"],
        ["1"],
        ["1"],
    )


@pytest.mark.parametrize(
    "named",
    [
        f"{TOOLS}.Counter",
        "{class_path: TRLEnvironment, init_args: {factory: {counter: " + TOOLS + ".Counter}}}",
    ],
)
def test_a_class_written_for_trl_can_be_named(named, litpost, capsys):
    tiny_model().save_pretrained("model")
    tokenizer_of("qwen2_5").save_pretrained("model")
    Path("rows.jsonl").write_text('{"prompt": "Go.", "goal": 0, "environment": "counter"}')
    litpost("evaluate", "model", "--data.train=rows.jsonl", "--max_new_tokens=2", f"--environment={named}")
    assert table(capsys)["reward"] == ["10"]


def test_a_fit_config_may_hold_our_options_and_no_typo(litpost, config, model_folder, capsys):
    config.write_text(config.read_text().replace("accelerator: cpu", "precision: 32") + "limit: 2")
    litpost("evaluate", "--config", config, model_folder)
    assert table(capsys)["episodes"] == ["2"]
    config.write_text(config.read_text().replace("max_new_tokens", "max_new_token"))
    with pytest.raises(SystemExit, match="Did you mean 'max_new_tokens'"):
        litpost("evaluate", "--config", config, model_folder)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        (
            "--graders+={class_path: BinaryJudge, init_args: {criterion: Kind, model: {class_path: Endpoint, "
            "init_args: {url: 'http://127.0.0.1', model: judge, key_variable: NOT_SET}}}}",
            "key_variable must be the name of an environment variable that is set",
        ),
        (
            "--environment={class_path: SQLEnvironment, init_args: {databases: missing}}",
            "missing, does not exist",
        ),
        (
            "--environment={class_path: Tools, init_args: {functions: [" + TOOLS + ".halve]}}",
            "leave out",
        ),
        ("--output=missing/out.jsonl", "does not exist"),
    ],
)
def test_a_mistake_is_named_before_any_work(option, message, litpost, config, model_folder):
    with pytest.raises(SystemExit, match=message):
        litpost("evaluate", "--config", config, model_folder, option)
