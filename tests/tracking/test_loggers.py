import json
import os
import signal
import socket
import subprocess
import sys
import tarfile
from contextlib import contextmanager, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

import httpx
import lightning as L
import pytest
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger
from matplotlib.figure import Figure
from tensorboard.plugin_util import markdown_to_safe_html

from litpost import history
from litpost.callbacks import Evaluate, GenerateSamples, RunCheckpoint, TokenCounter
from litpost.tracking import CSV, MLflow, TensorBoard, WandB, log_figure
from tests.processes import on_ranks, wait_until
from tests.runs import AtStep, contents, names_in, run, run_until
from tests.support import prompts
from tests.tracking.readers import from_mlflow, from_tensorboard, from_wandb

MARKUP = "<b>bold</b> **x** [a](http://b)\n```\n# c"
STEPS = [1, 2, 3, 4, 5]


@pytest.fixture(autouse=True)
def _own_homes(monkeypatch, tmp_path):
    for name in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "")  # Which also undoes what Lightning's own logger sets.


def watched(loggers, runner=run, more=(), **settings):
    figure = AtStep(2, lambda trainer: log_figure(trainer, "train/picture", Figure(figsize=(2, 1), dpi=50)))
    callbacks = [Evaluate(), GenerateSamples([MARKUP], max_new_tokens=3), TokenCounter(), figure, *more]
    settings |= {"logger": loggers, "log_every_n_steps": 1, "check_val_every_n_epoch": 100}
    return runner("grpo", callbacks=callbacks, data={"validation": prompts(2)}, **settings)


def killed_in_step_4(loggers):
    """It has logged step 3, and saved step 2."""
    with pytest.raises(ZeroDivisionError):
        watched(loggers, more=[AtStep(4, lambda _: 1 / 0)], saver=RunCheckpoint(2))


def assert_holds_the_run(scalars, expected):
    for name in ("train/loss", "train/reward/low_ids", "train/lr"):
        assert [step for step, _ in scalars[name]] == STEPS
        assert [value for _, value in scalars[name]] == pytest.approx(expected.series(name))
    sampled = [sum(each.sampled_tokens for each in rollout) for rollout in expected.rollouts]
    assert scalars["tokens/generated"] == [(step, sum(sampled[:step])) for step in STEPS]
    assert (
        [step for step, _ in scalars["val/reward"]]
        == [step for step, _ in scalars["samples/tokens"]]
        == [0, 5]
    )


def test_every_tracker_holds_the_same_run_after_a_failure_and_a_resume():
    def loggers():
        return [TensorBoard(), CSV(), MLflow(), WandB(offline=True)]

    expected = watched(False, folder="unbroken")
    killed_in_step_4(loggers())
    assert from_mlflow("sqlite:///run/logs/mlflow.db")[1].info.status == "FAILED"
    watched(loggers(), options={"micro_batch_tokens": 1999})  # The same packs, which round alike.

    table = {name: list(values.dropna().items()) for name, values in history("run").items()}
    assert_holds_the_run(table, expected)

    scalars, settings, events = from_tensorboard("run/logs")
    assert_holds_the_run(scalars, expected)
    assert scalars.keys() == table.keys()
    assert (settings["algorithm"], settings["group_size"], settings["schedule"]) == ("GRPO", 4, "Cosine")
    assert settings["versions.torch"] == version("torch")
    [image], texts = events.Images("train/picture"), events.Tensors("samples/table/text_summary")
    assert (image.step, image.width, image.height, [each.step for each in texts]) == (2, 100, 50, [0, 5])
    shown = markdown_to_safe_html(texts[0].tensor_proto.string_val[0])
    assert "&lt;b&gt;bold&lt;/b&gt; **x** [a](http://b)\n```\n# c" in shown and shown.count("<pre>") == 1

    scalars, tracked, client = from_mlflow("sqlite:///run/logs/mlflow.db")
    assert_holds_the_run(scalars, expected)
    assert scalars.keys() == table.keys() and tracked.info.status == "FINISHED"
    assert (tracked.data.params["data.batch_size"], tracked.data.params["micro_batch_tokens"]) == (
        "3",
        "2048",
    )
    assert tracked.data.tags["resumed.micro_batch_tokens"] == "1999"
    assert_has_media(client, tracked)

    scalars, settings, ids = from_wandb("run/logs/wandb")
    assert_holds_the_run({name: sorted(dict(values).items()) for name, values in scalars.items()}, expected)
    assert table.keys() <= scalars.keys() and len(ids) == 1 and settings["group_size"] == 4
    tables = [
        json.loads(path.read_text()) for path in Path("run/logs/wandb").glob("offline-*/**/*.table.json")
    ]
    assert [each["data"][0][1] for each in tables] == [MARKUP] * 2
    assert len([*Path("run/logs/wandb").glob("offline-*/**/*.png")]) == 1


def assert_has_media(client, tracked):
    folder = Path(client.download_artifacts(tracked.info.run_id, "", str(Path.cwd())))
    assert json.loads((folder / "samples/table/step_000005.json").read_text())["data"][0][1] == MARKUP
    assert (folder / "train/picture/step_000002.png").read_bytes().startswith(b"\x89PNG")
    assert not (folder / "code").exists()


def test_lightnings_own_loggers_get_the_same():
    loggers = [
        TensorBoardLogger("board"),
        CSVLogger("table"),
        MLFlowLogger("litpost", tracking_uri="sqlite:///own.db"),
    ]
    expected = watched(loggers)
    scalars, _, events = from_tensorboard("board/lightning_logs/version_0")
    assert_holds_the_run(scalars, expected)
    assert len(events.Images("train/picture")) == 1
    for folder in ("board", "table"):
        assert history(folder)["train/loss"].dropna().tolist() == pytest.approx(expected.series("train/loss"))
        assert "group_size: 4" in Path(folder, "lightning_logs/version_0/hparams.yaml").read_text()
    scalars, tracked, client = from_mlflow("sqlite:///own.db")
    assert_holds_the_run(scalars, expected)
    assert tracked.data.params["algorithm"] == "GRPO"
    assert_has_media(client, tracked)


def test_each_run_of_a_process_has_its_own_database():
    for folder in ("first", "second"):
        run(folder=folder, logger=MLflow(), steps=1)
        assert from_mlflow(f"sqlite:///{folder}/logs/mlflow.db")[1].info.run_name == folder


def odd(completions):
    return [1.0] * len(completions)


odd.__name__ = "正确"


def stop_in_an_odd_folder():
    stopping = partial(run_until, 2)
    watched(MLflow(tags={"api_key": "SECRET"}), stopping, folder="runs/5%25 why?", options={"graders": [odd]})


def test_odd_names_and_a_moved_folder_lose_nothing():
    on_ranks(1, stop_in_an_odd_folder)
    assert names_in("runs") == ["5%25 why?"]
    Path("runs/5%25 why?").rename("moved")
    watched(MLflow(), folder="moved", options={"graders": [odd]})
    assert names_in("runs") == [] and b"SECRET" not in Path("moved/logs/mlflow.db").read_bytes()
    scalars, tracked, client = from_mlflow("sqlite:///moved/logs/mlflow.db")
    assert scalars["train/reward/_6b63__786e_"] == [(step, 1) for step in STEPS]
    assert_has_media(client, tracked)


def test_a_resume_in_another_store_starts_a_run_there():
    run_until(2, logger=MLflow())
    run(logger=MLflow(tracking_uri=f"sqlite:///{Path.cwd()}/other.db"), log_every_n_steps=1)
    assert [step for step, _ in from_mlflow("sqlite:///other.db")[0]["train/loss"]] == [3, 4, 5]


def on_two():
    found = watched([TensorBoard(), CSV(), MLflow()], devices=2, strategy="ddp")
    del found.module
    return found


def test_two_ranks_write_one_run():
    expected, _ = on_ranks(2, on_two)
    assert_holds_the_run(from_tensorboard("run/logs")[0], expected)
    assert_holds_the_run(from_mlflow("sqlite:///run/logs/mlflow.db")[0], expected)
    assert len([*Path("run/logs").glob("events.*")]) == 1


def test_a_finished_run_is_left_alone_and_a_cut_line_is_no_harm():
    watched([TensorBoard(), CSV()], partial(run_until, 2))
    with Path("run/logs/metrics.csv").open("a") as file:
        file.write("3,0.")
    assert history("run").index.tolist() == [0, 1, 2]
    watched([TensorBoard(), CSV()])
    assert history("run")["train/loss"].dropna().index.tolist() == STEPS
    before = contents("run")
    watched([TensorBoard(), CSV(), MLflow(), WandB(offline=True)])
    assert contents("run") == before


def test_the_commit_is_recorded_and_code_is_uploaded_on_request():
    def git(*arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        return subprocess.run(
            ["git", *identity, *arguments], check=True, capture_output=True, text=True
        ).stdout

    Path("train.py").write_text("old\n")
    Path(".env").write_text("untracked")
    for command in (["init"], ["add", "train.py"], ["commit", "-m", "First"]):
        git(*command)
    Path("train.py").write_text("new\n")
    run(logger=[MLflow(upload_code=True), WandB(offline=True, upload_code=True)], steps=1)
    _, tracked, _ = from_mlflow("sqlite:///run/logs/mlflow.db")
    assert tracked.data.params["git.commit"] == git("rev-parse", "HEAD").strip()
    assert tracked.data.params["git.has_changes"] == "True"
    for pattern in ("mlflow/*/artifacts/code", "wandb/offline-*/files/code"):
        [code] = Path("run/logs").glob(pattern)
        assert "-old\n+new" in (code / "changes.diff").read_text()
        with tarfile.open(code / "code.tar.gz") as archive:
            assert archive.getnames() == ["train.py"]


@contextmanager
def mlflow_server():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{(port := probe.getsockname()[1])}"
    options = [f"--port={port}", "--host=127.0.0.1", "--workers=1", "--backend-store-uri=sqlite:///server.db"]
    command = [sys.executable, "-m", "mlflow", "server", *options]
    variables = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    server = subprocess.Popen(command, start_new_session=True, env=variables)

    def is_up():
        assert server.poll() is None
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health", trust_env=False).is_success

    try:
        wait_until(is_up)
        yield url, lambda number: os.killpg(server.pid, number)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_a_server_gets_the_run_and_training_outlives_it(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with mlflow_server() as (url, send):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        watched(MLflow(), partial(run_until, 2))
        assert from_mlflow(url)[1].info.status == "KILLED"
        watched(MLflow())
        expected = watched(False, folder="unbroken")
        scalars, tracked, client = from_mlflow(url)
        assert_holds_the_run(scalars, expected)
        assert_has_media(client, tracked)
        assert not Path("run/logs/mlflow.db").exists()

        monkeypatch.setattr("litpost.tracking.background.PATIENCE_SECONDS", 1)
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        for name, number, logger in (
            ("hung", signal.SIGSTOP, MLFlowLogger("other", tracking_uri=url)),
            ("gone", signal.SIGKILL, MLflow("other")),
        ):
            with pytest.warns(
                UserWarning, match="MLflow is missing some of this run's logs, and training goes on"
            ):
                found = watched(
                    [logger, CSV()], folder=name, more=[AtStep(2, lambda _, number=number: send(number))]
                )
            assert (
                found.series("train/loss") == expected.series("train/loss") and history(name).index[-1] == 5
            )
            if name == "hung":
                send(signal.SIGCONT)


def test_a_users_own_metric_is_logged_at_the_same_step():
    class Own(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            self.log("mine/step", float(trainer.global_step))

    run(logger=CSV(), callbacks=[Own(), TokenCounter()], log_every_n_steps=2)
    assert history("run")["mine/step"].dropna().to_dict() == {2: 2, 4: 4}
    assert history("run")["tokens/trained"].index.tolist() == [2, 4, 5]
