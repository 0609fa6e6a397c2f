"""Scalars, settings, tables and figures for whichever loggers a trainer has. Only the first rank writes."""

import csv
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger, Logger, MLFlowLogger, TensorBoardLogger, WandbLogger

from litpost.errors import printable
from litpost.tracking.background import defer
from litpost.tracking.loggers import RunLogger

_LONGEST_PARAMETER = 250  # As Lightning cuts them for MLflow.


def note_scalars(trainer: Trainer, values: Mapping[str, float]) -> None:
    """For callbacks to monitor."""
    trainer.callback_metrics.update(
        {name: torch.tensor(each, dtype=torch.float64) for name, each in values.items()}
    )


def log_scalars(trainer: Trainer, values: Mapping[str, float]) -> None:
    """At the trainer's step, and with counts exact, which `self.log` would round to fp32."""
    note_scalars(trainer, values)
    for logger in trainer.loggers if trainer.is_global_zero else ():
        logger.log_metrics(dict(values), trainer.global_step)


def log_settings(trainer: Trainer, settings: dict[str, Any]) -> None:
    for logger in trainer.loggers if trainer.is_global_zero else ():
        if isinstance(inner := getattr(logger, "inner", logger), MLFlowLogger):
            defer(inner, partial(_log_parameters, inner, settings))
        else:
            logger.log_hyperparams(settings)
        if isinstance(logger, TensorBoardLogger):  # It has written its file by now, and never does again.
            Path(logger.log_dir, logger.NAME_HPARAMS_FILE).unlink(missing_ok=True)
            logger.save()


def log_table(trainer: Trainer, name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Cells are text or numbers, and text stays text."""
    step, data = trainer.global_step, [list(row) for row in rows]
    for logger in _loggers(trainer):
        if isinstance(logger, TensorBoardLogger):
            # Indented, it is a block of code, which is the only text that Markdown leaves alone.
            blocks = (
                "\n".join(f"{column}: {cell}" for column, cell in zip(columns, row, strict=True))
                for row in data
            )
            logger.experiment.add_text(
                name, textwrap.indent(printable("\n\n".join(blocks)), "    ", lambda _: True), step
            )
        elif isinstance(logger, MLFlowLogger):
            # In the form of `log_table`, whose index of tables overflows after about a hundred.
            table = {"columns": list(columns), "data": data}
            defer(logger, partial(_to_mlflow, logger, "log_dict", table, f"{_file(name, step)}.json"))
        elif isinstance(logger, WandbLogger):
            logger.log_table(name, list(columns), data, step=step)
        elif isinstance(logger, CSVLogger):
            with _place(logger, name, step, "csv").open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([map(_inert, row) for row in (columns, *data)])


def log_figure(trainer: Trainer, name: str, figure: Any) -> None:
    """A Matplotlib figure."""
    import numpy as np
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from PIL import Image

    (canvas := FigureCanvasAgg(figure)).draw()
    step, pixels = trainer.global_step, np.array(canvas.buffer_rgba())[..., :3]
    image = Image.fromarray(pixels)
    for logger in _loggers(trainer):
        if isinstance(logger, TensorBoardLogger):
            logger.experiment.add_image(name, pixels, step, dataformats="HWC")
        elif isinstance(logger, MLFlowLogger):
            defer(logger, partial(_to_mlflow, logger, "log_image", image, f"{_file(name, step)}.png"))
        elif isinstance(logger, WandbLogger):
            logger.log_image(name, [image], step)
        elif isinstance(logger, CSVLogger):
            image.save(_place(logger, name, step, "png"))


def _loggers(trainer: Trainer) -> Iterator[Logger | None]:
    for logger in trainer.loggers if trainer.is_global_zero else ():
        yield logger.inner if isinstance(logger, RunLogger) else logger


def _log_parameters(logger: MLFlowLogger, settings: Mapping[str, Any]) -> None:
    """MLflow lets no parameter change, so what a resume changed becomes a tag."""
    from mlflow.entities import Param, RunTag

    client, run = logger.experiment, str(logger.run_id)
    known = client.get_run(run).data.params
    texts = {
        re.sub(r"[^\w./ -]", "_", name): str(each)[:_LONGEST_PARAMETER] for name, each in settings.items()
    }
    client.log_batch(
        run,
        params=[Param(name, text) for name, text in texts.items() if name not in known],
        tags=[
            RunTag(f"resumed.{name}", text) for name, text in texts.items() if known.get(name, text) != text
        ],
    )


def _to_mlflow(logger: MLFlowLogger, method: str, content: Any, path: str) -> None:
    getattr(logger.experiment, method)(logger.run_id, content, path)


def _file(name: str, step: int) -> str:
    return f"{name}/step_{step:06}"


def _place(logger: CSVLogger, name: str, step: int, suffix: str) -> Path:
    path = Path(logger.log_dir, f"{_file(name, step)}.{suffix}")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip()[:1] in tuple("=+-@") else cell
