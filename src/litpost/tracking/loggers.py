"""Loggers that write in the run folder, continue across a resume, and write nothing before training does."""

import csv
from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger

from litpost.checkpoints.run_folder import set_aside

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


def _write_settings(folder: Path, settings: Mapping[str, Any]) -> None:
    (folder / "hparams.yaml").write_text(yaml.safe_dump(settings, sort_keys=False), encoding="utf-8")


class TensorBoard(RunLogger):
    """Event files in `logs/`."""

    def build(self, folder: Path, step: int) -> Logger:
        return _EventsIn(folder, name="", version="", default_hp_metric=False, purge_step=step + bool(step))

    def log_hyperparams(self, params: Any, *_: Any, **__: Any) -> None:
        from torch.utils.tensorboard.summary import hparams

        if self.inner:
            _write_settings(Path(self.log_dir), params)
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
        _write_settings(self._path.parent, params)

    def save(self) -> None:
        pass

    def finalize(self, status: str) -> None:
        pass
