"""The report: one page, with no script and nothing to fetch."""

import base64
import io
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from litpost.conversations import message_text
from litpost.errors import UsageError, require
from litpost.report.charts import colour, draw, series
from litpost.report.runs import Run

_PHASES = ("sampling", "environment", "grading", "measuring", "planning", "forward_backward", "optimizer")
_HEADLINES = (
    "reward",
    "environment/success",
    "loss",
    "accuracy",
    "completion_tokens",
    "kl",
    "flat_groups",
    "grad_norm",
)
_ORDER = ("val/", "train/", "samples/", "tokens/")
_MOST_HEADLINES, _CONVERSATIONS = 4, 4


def write_report(*runs: str | PathLike, output: str | PathLike | None = None) -> Path:
    """By default to `report.html`, in the run's folder if there is one run."""
    require(runs, "Name at least one run folder.")
    path = Path(output or Path(runs[0] if len(runs) == 1 else "", "report.html")).expanduser()
    text = page([Run.read(name) for name in dict.fromkeys(runs)])
    try:
        is_free = not path.exists() or b"<title>litpost: " in path.read_bytes()
        require(is_free, f"{path} exists, and is not a report. Choose another output.")
        path.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from error
    return path


def page(runs: Sequence[Run]) -> str:
    templates = Environment(loader=PackageLoader("litpost.report", ""), autoescape=True, trim_blocks=True)
    templates.filters |= {"said": message_text, "colour": colour, "figure": _figure}
    names = sorted(
        {name for run in runs for name in run.history if len(series(run.history, str(name)))}, key=str
    )
    shown = [each for each in _HEADLINES if {f"train/{each}", f"val/{each}"} & set(names)]
    if "train/reward" in names:  # A policy gradient's loss says nothing of progress.
        shown = [
            each for each in shown if each != "loss" or any("train/reward" not in run.history for run in runs)
        ]
    shown = shown[:_MOST_HEADLINES]
    headed = {"epoch", *(f"{split}/{each}" for each in shown for split in ("train", "val"))}
    others = [str(name) for name in names if name not in headed]
    others = sorted((name for name in others if not _repeats_its_total(runs, name)), key=_place)
    constant = {name: values.pop() for name in others if len(values := _values(runs, name)) == 1}
    keys = list(dict.fromkeys(key for run in runs for key in run.settings))
    settings = {key: [run.settings.get(key, "") for run in runs] for key in keys}
    return templates.get_template("page.html").render(
        runs=runs,
        summaries=[_summary(run) for run in runs],
        headlines={name: _chart(runs, f"train/{name}", f"val/{name}") for name in shown},
        charts={name: _chart(runs, name) for name in others if name not in constant},
        constant=constant,
        phases=[_phases(run) for run in runs],
        longest=max(sum(_phases(run).values()) for run in runs),
        differing={
            key: values for key, values in settings.items() if any(each != values[0] for each in values)
        },
        settings=settings,
        conversations=[run.conversations(_CONVERSATIONS) for run in runs],
    )


def _place(name: str) -> int:
    return next((index for index, start in enumerate(_ORDER) if name.startswith(start)), len(_ORDER))


def _repeats_its_total(runs: Sequence[Run], name: str) -> bool:
    """As the scores of a run's only grader do."""
    total = name.rpartition("/")[0]
    return all(series(run.history, name).equals(series(run.history, total)) for run in runs)


def _values(runs: Sequence[Run], name: str) -> set[float]:
    return {value for run in runs for value in series(run.history, name).unique()}


def _summary(run: Run) -> dict[str, Any]:
    """Training's figure is a mean over a tenth of the run, at each end."""
    name = "reward" if "train/reward" in run.history else "loss"
    trained, validated = (series(run.history, f"{split}/{name}") for split in ("train", "val"))
    tenth, tokens = len(trained) // 10 + 1, series(run.history, "tokens/trained")
    steps = int(run.history.index.max()) if len(run.history) else 0
    seconds = series(run.history, "train/seconds/step")
    return {
        "metric": name,
        "steps": steps,
        "train": [trained.head(tenth).mean(), trained.tail(tenth).mean()] if len(trained) else [],
        "val": dict(validated.iloc[[0, -1]].items()) if len(validated) else {},
        "not_finite": _not_finite(run),
        "minutes": seconds.mean() * steps / 60 if len(seconds) else None,
        "tokens": int(tokens.iloc[-1]) if len(tokens) else None,
    }


def _not_finite(run: Run) -> dict[str, int]:
    """The first step at which each of these broke down, which no curve shows."""
    steps = run.history.loc[series(run.history, "train/seconds/step").index]
    broken = {name: steps.index[~np.isfinite(steps[name])] for name in ("train/loss",) if name in steps}
    broken |= {str(name): steps.index[np.isinf(steps[name])] for name in steps if name not in broken}
    return {name: int(found[0]) for name, found in broken.items() if len(found)}


def _phases(run: Run) -> dict[str, float]:
    found = {name: series(run.history, f"train/seconds/{name}") for name in _PHASES}
    steps = max(map(len, found.values()))
    means = {name: values.sum() / steps for name, values in found.items() if len(values)}
    return {name: seconds for name, seconds in means.items() if seconds > 0.001 * sum(means.values())}


def _chart(runs: Sequence[Run], name: str, dotted: str | None = None) -> str:
    figure = Figure(figsize=(3.7, 2.3))
    figure.subplots_adjust(left=0.15, right=0.97, bottom=0.11, top=0.92)
    draw(figure.subplots(), [run.history for run in runs], name, dotted)
    figure.savefig(picture := io.BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(picture.getvalue()).decode()


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
