"""Which of a run's checkpoints to resume from, or to export."""

import math
from collections.abc import Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from litpost.checkpoints.files import DamagedCheckpoint, damage_in, is_checkpoint, read_checkpoint
from litpost.checkpoints.run_folder import RunFolder, checkpoints_in, step_of
from litpost.distributed import Ranks
from litpost.errors import UsageError, require, require_local

STATE_KEY = "RunCheckpoint"


def newest_whole(folder: RunFolder, ranks: Ranks) -> tuple[Path | None, list[Path]]:
    """The newest checkpoint that is not damaged, and the newer ones that are."""
    damaged: list[Path] = []
    for path in ranks.on_first(folder.checkpoints):
        require(
            all(ranks.gather(path.exists())),
            f"Not every machine sees {path}. Put the run on a shared filesystem.",
        )
        if not (damage := damage_in(path, ranks)):
            return path, damaged
        rank_zero_warn(f"{damage} Looking for an earlier checkpoint.")
        damaged.append(path)
    require(not damaged, f"Every checkpoint in {folder.latest} is damaged. A new run needs another folder.")
    return None, []


def checkpoint_to_resume(
    folder: RunFolder, given: str | PathLike | None, ranks: Ranks
) -> tuple[Path | None, str | None, list[Path]]:
    """The checkpoint, the `ckpt_path` that the run began with, and the damaged ones that were passed over.

    A run that began with `given` and has saved since goes on from there, or each requeue would start over.
    """
    require_local(given)
    own, damaged = newest_whole(folder, ranks)
    wanted = None if given is None else Path(given).expanduser().resolve()
    if own is None:
        if wanted:
            require_whole(wanted, ranks)
        return wanted, str(wanted) if wanted else None, []
    origin = _state(own).get("origin")
    # Lightning's own callbacks may name a checkpoint of this very run.
    is_inside = wanted is not None and wanted.is_relative_to(folder.path.resolve())
    require(
        wanted is None
        or str(wanted) == origin
        or (is_inside and read_checkpoint(wanted)["global_step"] >= step_of(own)),
        f"{folder.path} holds a run that is at step {step_of(own)}. To continue it, leave ckpt_path out. "
        f"To start from {given}, choose another trainer.default_root_dir.",
    )
    return own, origin, damaged


def best_scores(folder: RunFolder, monitor: str | None, mode: str) -> dict[Path, float]:
    """Read from the files, so that no list of them can disagree with the disk after a kill."""
    return {
        path: state["score"]
        for path, state in _best_states(folder).items()
        if (state["monitor"], state["mode"]) == (monitor, mode)
    }


def checkpoint_to_export(source: Path, best: bool) -> Path:
    """`source` is a checkpoint or a run folder. The best is by the metric that the run monitored last."""
    folder = RunFolder(source.parent if source.name == "checkpoints" and checkpoints_in(source) else source)
    if is_checkpoint(source):
        require(not best, f"--best cannot apply: {source} is one checkpoint, not a run folder.")
    elif best:
        states = list(_best_states(folder).values())
        require(states, f"{source} has no best checkpoint. RunCheckpoint keeps one if it is given a monitor.")
        source = ranked(best_scores(folder, states[0]["monitor"], states[0]["mode"]), states[0]["mode"])[0]
    else:
        newest, _ = newest_whole(folder, Ranks())
        if newest is None:
            raise UsageError(f"There is no checkpoint in {folder.latest}.")
        return newest
    require_whole(source, Ranks())
    return source


def require_whole(path: Path, ranks: Ranks) -> None:
    require(path.exists(), f"The checkpoint {path} does not exist.")
    require(
        is_checkpoint(path), f"{path} is not a checkpoint. A run's are named like checkpoints/step_N.ckpt."
    )
    damage = damage_in(path, ranks)
    require(not damage, str(damage))


def ranked(scores: Mapping[Path, float], mode: str) -> list[Path]:
    """Best first. Of equals, the earlier."""
    return sorted(scores, key=lambda path: (-merit(scores[path], mode), step_of(path)))


def merit(score: float, mode: str) -> float:
    """Higher is better, and NaN is worst."""
    return -math.inf if math.isnan(score) else score if mode == "max" else -score


def _best_states(folder: RunFolder) -> dict[Path, dict[str, Any]]:
    states = {}
    for path in checkpoints_in(folder.best):
        with suppress(DamagedCheckpoint):
            states[path] = _state(path)
    return {path: state for path, state in states.items() if state.get("score") is not None}


def _state(path: Path) -> dict[str, Any]:
    return read_checkpoint(path).get("callbacks", {}).get(STATE_KEY, {})
