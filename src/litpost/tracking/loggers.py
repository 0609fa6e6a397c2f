"""Loggers that write in the run folder, continue across a resume, and write nothing before training does."""

import csv
import os
import uuid
from abc import abstractmethod
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lightning.pytorch.loggers import CSVLogger, Logger, MLFlowLogger, TensorBoardLogger, WandbLogger
from lightning_utilities import module_available

from litpost.checkpoints.run_folder import set_aside
from litpost.errors import require
from litpost.tracking.background import Background, defer
from litpost.tracking.provenance import write_code

METRICS = "metrics.csv"


class RunLogger(Logger):
    """Builds one of Lightning's loggers once the run's folder is chosen and locked and its step is known."""

    def __init__(self) -> None:
        super().__init__()
        self.inner: Logger | None = None
        self.root = Path()
        self.was_stopped = False

    @abstractmethod
    def build(self, folder: Path, step: int) -> Logger:
        """Training goes on after `step`. Whatever a killed job logged past it is about to be logged again."""

    def open(self, root: Path, step: int) -> None:
        self.root, self.was_stopped = root, False
        Path(self.log_dir).mkdir(parents=True, exist_ok=True)
        self.inner = self.build(Path(self.log_dir), step)

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.root)

    @property
    def log_dir(self) -> str:
        return str(self.root / "logs")

    @property
    def experiment(self) -> Any:
        return getattr(self.inner, "experiment", None)

    def log_metrics(self, metrics: Any, step: int | None = None) -> None:
        if self.inner:
            self.inner.log_metrics(metrics, step)

    def log_hyperparams(self, params: Any, *_: Any, **__: Any) -> None:
        if self.inner:
            self.inner.log_hyperparams(params)

    def save(self) -> None:
        if self.inner:
            self.inner.save()

    def finalize(self, status: str) -> None:
        if inner := self.inner:
            self.inner = None
            inner.finalize("KILLED" if self.was_stopped else status)


class TensorBoard(RunLogger):
    """Event files in `logs/`."""

    def build(self, folder: Path, step: int) -> Logger:
        return _EventsIn(folder, name="", version="", default_hp_metric=False, purge_step=step + bool(step))

    def log_hyperparams(self, params: Any, *_: Any, **__: Any) -> None:
        from torch.utils.tensorboard.summary import hparams

        if self.inner:
            plain = {
                name: each if isinstance(each, int | float) else str(each) for name, each in params.items()
            }
            for summary in hparams(
                plain, dict.fromkeys(("train/loss", "train/reward", "val/loss", "val/reward"), 0)
            ):
                self.experiment.file_writer.add_summary(summary)


class _EventsIn(TensorBoardLogger):
    @property
    def log_dir(self) -> str:
        return self.save_dir  # Lightning's would expand a `$` in it.

    def save(self) -> None:
        self.experiment.flush()


class CSV(RunLogger):
    """`logs/metrics.csv` and `logs/hparams.yaml`, which `litpost report` reads."""

    def build(self, folder: Path, step: int) -> Logger:
        return _ContinuedCSV(folder, step)


class _ContinuedCSV(CSVLogger):
    """Lightning's deletes the file on a resume, and a kill while it adds a column would lose the rest."""

    def __init__(self, folder: Path, step: int) -> None:
        super().__init__(folder, name="", version="")
        self._path, self._columns = folder / METRICS, ["step"]
        if not step:
            set_aside(self._path)
        self._rewrite([], last_step=step)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if new := [name for name in metrics if name not in self._columns]:
            self._rewrite(new)
        with self._path.open("a", encoding="utf-8", newline="") as file:
            values = {name: each if isinstance(each, int) else float(each) for name, each in metrics.items()}
            csv.DictWriter(file, self._columns).writerow(values | {"step": step or 0})

    def _rewrite(self, new_columns: list[str], last_step: float = float("inf")) -> None:
        text = self._path.read_text(encoding="utf-8") if self._path.exists() else ""
        reader = csv.DictReader(text.split("\n")[:-1])  # A kill may have cut the last line.
        rows = [row for row in reader if int(row["step"]) <= last_step]
        self._columns = [*(reader.fieldnames if rows and reader.fieldnames else self._columns), *new_columns]
        with (staged := self._path.with_name(f".{METRICS}")).open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, self._columns)
            writer.writeheader()
            writer.writerows(rows)
        staged.replace(self._path)

    def log_hyperparams(self, params: Any = None) -> None:
        import yaml

        self._path.with_name("hparams.yaml").write_text(
            yaml.safe_dump(params, sort_keys=False), encoding="utf-8"
        )

    def save(self) -> None:
        pass

    def finalize(self, status: str) -> None:
        pass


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
        logger = _ContainedMLflow(
            self.experiment_name,
            self.run_name or self.root.absolute().name,
            given or f"sqlite:///{folder.absolute() / 'mlflow.db'}",
            dict(self.tags or {}),
            artifact_location=None if given else (folder.absolute() / "mlflow").as_uri(),
            run_id=note.read_text(encoding="utf-8") if step and note.exists() else None,
        )
        self._latest: dict[str, int] = {}
        self._write = logger.log_metrics
        Background(logger).submit(self._start, logger, note)
        return logger

    def _start(self, logger: MLFlowLogger, note: Path) -> None:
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
        self._write({name: each for name, each in metrics.items() if step > self._latest.get(name, -1)}, step)


class WandB(RunLogger):
    """A Weights & Biases run, which a resume continues. It needs the `wandb` extra, and `wandb login`.

    Args:
        project: On W&B.
        entity: The team or user. Defaults to your own.
        run_name: Defaults to the run folder's name.
        tags: For the run.
        offline: Only write to `logs/wandb`, for `wandb sync`.
        upload_code: Also store the files that git tracks, and their diff from the last commit.
    """

    def __init__(
        self,
        project: str = "litpost",
        entity: str | None = None,
        run_name: str | None = None,
        tags: list[str] | None = None,
        offline: bool = False,
        upload_code: bool = False,
    ) -> None:
        super().__init__()
        require(module_available("wandb"), "WandB needs the wandb package: pip install wandb")
        self.project, self.entity, self.run_name, self.tags = project, entity, run_name, tags
        self.offline, self.upload_code = offline, upload_code

    def build(self, folder: Path, step: int) -> Logger:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        if not (step and (note := folder / "wandb-run-id").exists()):
            (note := folder / "wandb-run-id").write_text(uuid.uuid4().hex[:12], encoding="utf-8")
        # The command line and the console may show a key.
        settings = wandb.Settings(
            save_code=False, disable_code=True, disable_git=True, x_disable_meta=True, console="off"
        )
        run = wandb.init(
            self.entity,
            self.project,
            dir=folder.absolute(),
            id=note.read_text(encoding="utf-8"),
            name=self.run_name or self.root.absolute().name,
            tags=self.tags,
            mode="offline" if self.offline else None,
            resume="allow",
            reinit="create_new",
            settings=settings,
        )
        run.define_metric("*", step_metric="trainer/global_step", step_sync=True)
        if self.upload_code:
            (code := folder / "code").mkdir(exist_ok=True)
            write_code(code)
            run.save(str(code.absolute() / "*"), base_path=str(folder.absolute()), policy="now")
        return WandbLogger(experiment=run)

    def finalize(self, status: str) -> None:
        run = self.experiment
        super().finalize(status)
        if run is not None:
            run.finish(exit_code=int(status != "success" and not self.was_stopped))
