import json
from pathlib import Path

import pytest
import yaml

from litpost import history
from litpost.graders import Grader
from tests.graders.server import Server, completion
from tests.tracking.readers import from_mlflow, from_tensorboard


def test_a_fit_is_watched_by_default(litpost, config):
    litpost("fit", "--config", config, "--data.validation=rows.jsonl")
    names = {"train/reward", "train/seconds/sampling", "tokens/generated", "val/reward"}
    assert names <= {*history("out")} and names <= {*from_tensorboard("out/logs")[0]}
    kept = sorted(str(path.relative_to("out/rollouts")) for path in Path("out").rglob("*.jsonl"))
    assert kept == ["train/step_000001.jsonl", "train/step_000002.jsonl", "val/step_000002.jsonl"]


def test_no_logger_means_no_logs(litpost, config):
    litpost("fit", "--config", config, "--trainer.logger=false")
    assert not Path("out/logs").exists() and not Path("out/rollouts").exists()


class Own(Grader):
    def __init__(self, api_key: str):
        self.api_key = api_key

    def __call__(self, completions, **_):
        return [1.0] * len(completions)


def test_a_key_is_in_no_file_of_the_run_and_not_in_the_console(litpost, config, monkeypatch, capfd):
    monkeypatch.setenv("WANDB_API_KEY", "SECRET" + "a" * 34)
    monkeypatch.setenv("JUDGE_KEY", "SECRET1")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    for name in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(Path.cwd() / "home"))
    verdict = completion(json.dumps({"reasoning": "Fine.", "verdict": "PASS"}))
    with Server(lambda body: verdict) as judge, Server(lambda body: (403, {})) as tracker:
        endpoint = {
            "class_path": "Endpoint",
            "init_args": {"url": judge.url, "model": "m", "key_variable": "JUDGE_KEY"},
        }
        grader = {"class_path": "BinaryJudge", "init_args": {"model": endpoint, "criterion": "Is it right?"}}
        loggers = [
            {"class_path": "TensorBoard"},
            {
                "class_path": "MLflow",
                "init_args": {"tracking_uri": tracker.url.replace("//", "//me:SECRET2@")},
            },
            {"class_path": "WandB", "init_args": {"offline": True}},
        ]
        own = {"class_path": "tests.cli.test_tracking.Own", "init_args": {"api_key": "SECRET3"}}
        arguments = [
            f"--model.graders={json.dumps([grader, own])}",
            f"--trainer.logger={json.dumps(loggers)}",
        ]
        with pytest.warns(UserWarning, match="MLflow is missing") as warned:
            litpost("fit", "--config", config, *arguments, "--trainer.callbacks+=GenerateSamples")
    litpost("report", "out")
    assert judge.requests[0]["key"] == "Bearer SECRET1"
    files = [path for path in Path("out").rglob("*") if path.is_file()]
    assert {".wandb", ".ckpt", ".jsonl", ".html", ".csv", ".yaml"} <= {path.suffix for path in files}
    assert [path for path in files if b"SECRET" in path.read_bytes()] == []
    assert "SECRET" not in "".join([*capfd.readouterr(), *(str(each.message) for each in warned)])


def test_the_manuals_config_runs(litpost, config):
    page = (Path(__file__).parents[2] / "docs/tracking.md").read_text(encoding="utf-8")
    given = yaml.safe_load(page.split("```yaml")[1].split("```")[0])
    Path("watch.yaml").write_text(yaml.safe_dump(given))
    litpost("fit", "--config", config, "--config", "watch.yaml", "--data.validation=rows.jsonl")
    assert {"val/eval/pass_at_4", "samples/tokens"} <= {*from_mlflow("sqlite:///out/logs/mlflow.db")[0]}
    assert history("out")["val/reward"].count() == 3


def test_running_out_of_memory_is_a_plain_error(litpost, sft_arguments, monkeypatch):
    monkeypatch.setattr("litpost.SFT.loss", lambda *_: bytearray(2**60))
    with pytest.raises(SystemExit, match=r"Memory ran out\. Set micro_batch_tokens to 1024"):
        litpost("fit", *sft_arguments)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--trainer.callbacks+=StopEarli", "Did you mean 'StopEarly'"),
        ("--trainer.logger=Mlflow", "Did you mean 'MLflow'"),
    ],
)
def test_a_misspelt_name_gets_a_suggestion(litpost, config, argument, message):
    with pytest.raises(SystemExit, match=message):
        litpost("fit", "--config", config, argument)
