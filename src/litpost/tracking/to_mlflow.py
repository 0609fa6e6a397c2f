"""A run in MLflow."""

import os
import re
import sqlite3
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

from lightning.pytorch.loggers import Logger, MLFlowLogger

from litpost.checkpoints.settings import without_secrets
from litpost.tracking.background import Background, defer
from litpost.tracking.loggers import RunLogger
from litpost.tracking.provenance import write_code


class _ContainedMLflow(MLFlowLogger):
    """Lightning's makes its address the whole process's, where the next run would find it."""

    @property
    def experiment(self) -> Any:
        client, name = self._mlflow_client, self._experiment_name
        if self._run_id is None:
            found = client.get_experiment_by_name(name)
            experiment = (
                found.experiment_id if found else client.create_experiment(name, self._artifact_location)
            )
            self._run_id = client.create_run(experiment, tags=self.tags, run_name=self._run_name).info.run_id
        self._initialized = True
        return client


class MLflow(RunLogger):
    """An MLflow run, which a resume continues.

    Args:
        experiment_name: Created if it is not there.
        tracking_uri: Defaults to `MLFLOW_TRACKING_URI`, or else to `logs/mlflow.db`, which needs no server.
        run_name: Defaults to the run folder's name.
        tags: For the run.
        upload_code: Also store the files that git tracks, and their diff from the last commit.
    """

    def __init__(
        self,
        experiment_name: str = "litpost",
        tracking_uri: str | None = None,
        run_name: str | None = None,
        tags: dict[str, str] | None = None,
        upload_code: bool = False,
    ) -> None:
        super().__init__()
        self.experiment_name, self.tracking_uri, self.run_name = experiment_name, tracking_uri, run_name
        self.tags, self.upload_code = tags, upload_code

    def build(self, folder: Path, step: int) -> Logger:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        given, note = self.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI"), folder / "mlflow-run-id"
        artifacts = (folder.absolute() / "mlflow").as_uri()
        if not given and (folder / "mlflow.db").exists():
            _follow_a_move(folder / "mlflow.db", artifacts)
        logger = _ContainedMLflow(
            self.experiment_name,
            self.run_name or self.root.absolute().name,
            given or f"sqlite:///{quote(str(folder.absolute()))}/mlflow.db",
            without_secrets(dict(self.tags or {})),
            artifact_location=None if given else artifacts,
            run_id=note.read_text(encoding="utf-8") if step and note.exists() else None,
        )
        self._latest: dict[str, int] = {}
        self._write = logger.log_metrics
        Background(logger).submit(self._start, logger, note)
        return logger

    def _start(self, logger: MLFlowLogger, note: Path) -> None:
        from mlflow.exceptions import MlflowException

        try:
            logger.experiment.get_run(logger.run_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            logger._run_id = None  # It began in another store.
        client, run = logger.experiment, str(logger.run_id)
        note.write_text(run, encoding="utf-8")
        client.update_run(run, status="RUNNING")
        self._latest = {each.key: each.step for each in client.get_run(run).data.to_proto().metrics}
        if self.upload_code:
            with TemporaryDirectory() as code:
                write_code(Path(code))
                client.log_artifacts(run, code, "code")

    def log_metrics(self, metrics: Any, step: int | None = None) -> None:
        if self.inner:
            defer(self.inner, partial(self._write_new, metrics, step or 0))

    def _write_new(self, metrics: Mapping[str, float], step: int) -> None:
        """MLflow cannot forget a step, so one that is played again keeps its first values."""
        named = {_as_mlflow_takes(name): each for name, each in metrics.items()}
        self._write({name: each for name, each in named.items() if step > self._latest.get(name, -1)}, step)


def _as_mlflow_takes(name: str) -> str:
    """Lightning would drop other characters, and MLflow refuses a whole batch for one bad name."""
    return re.sub(
        r"[^\w/. -]|^[/.]|(?<=/)[/.]|/$", lambda found: f"_{ord(found[0]):x}_", name, flags=re.ASCII
    )


def _follow_a_move(database: Path, artifacts: str) -> None:
    """MLflow stores where tables and figures are as full paths, and has no call that changes them."""
    with closing(sqlite3.connect(database)) as connection, connection:
        if connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'runs'").fetchone():
            connection.execute("UPDATE experiments SET artifact_location = ?", [artifacts])
            connection.execute(
                "UPDATE runs SET artifact_uri = ? || '/' || run_uuid || '/artifacts'", [artifacts]
            )
