"""What a run folder holds about how the run went."""

import io
import json
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from litpost.errors import require

# The same prompts each time, if there are any such.
_KINDS = ("samples", "val", "train")
_LOG_FILES = ("metrics.csv", "events.out.tfevents.*")
_EMPTY_EVENTS_BYTES = 100


def history(run: str | PathLike) -> pd.DataFrame:
    """A row for each step and a column for each metric. NaN where a metric was not logged."""
    folder = _logs(Path(run).expanduser())
    if (path := folder / "metrics.csv").exists():
        text = path.read_text(encoding="utf-8")
        require("step" in text.partition("\n")[0].strip().split(","), f"{path} has no column of steps.")
        frame = pd.read_csv(
            io.StringIO(text[: text.rfind("\n") + 1]), float_precision="round_trip"
        )  # Whole lines.
        return frame.groupby("step").last().astype(float)
    from tensorboard.backend.event_processing.event_accumulator import SCALARS, EventAccumulator

    events = EventAccumulator(str(folder), {SCALARS: 0}).Reload()
    names = [name for name in events.Tags()[SCALARS] if name != "hp_metric"]
    frame = pd.DataFrame({name: {each.step: each.value for each in events.Scalars(name)} for name in names})
    return frame.sort_index().rename_axis("step")


@dataclass(frozen=True)
class Run:
    name: str
    folder: Path
    history: pd.DataFrame
    settings: dict[str, Any]

    @classmethod
    def read(cls, given: str | PathLike) -> "Run":
        folder = Path(given).expanduser()
        path = _logs(folder) / "hparams.yaml"
        # As text, since a user's own hyperparameters may be tagged as Python objects.
        settings = yaml.load(path.read_text(encoding="utf-8"), yaml.BaseLoader) if path.exists() else None
        return cls(str(given).rstrip("/"), folder, history(folder), settings or {})

    def conversations(self, count: int) -> tuple[str, list[list[dict[str, Any]]]]:
        """Their kind, and some of different rows from the first step that has any and from the last."""
        found = {kind: sorted(self.folder.glob(f"rollouts/{kind}/step_*.jsonl")) for kind in _KINDS}
        kind = max(_KINDS, key=lambda kind: min(len(found[kind]), 2))
        return kind, [
            _first_samples(path, count) for path in dict.fromkeys(found[kind][:1] + found[kind][-1:])
        ]


def _logs(folder: Path) -> Path:
    """The run's own logs, or else those that one of Lightning's loggers wrote last."""
    require(folder.is_dir(), f"There is no run folder at {folder}.")

    def files_in(place: str) -> list[Path]:
        return [path for name in _LOG_FILES for path in folder.glob(place + name)]

    files = files_in("logs/") or sorted(
        files_in("") + files_in("lightning_logs/*/"),
        key=lambda path: (path.stat().st_size > _EMPTY_EVENTS_BYTES, path.stat().st_mtime),
        reverse=True,
    )
    require(files, f"{folder} holds no logs of a run. Name a run's own folder, such as runs/exp_001.")
    return files[0].parent


def _first_samples(path: Path, count: int) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    with path.open(encoding="utf-8") as lines:
        for record in map(json.loads, lines):
            found += [record] * (record["sample"] == 0)
            if len(found) == count:
                break
    return found
