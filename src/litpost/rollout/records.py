"""Trajectories as JSON Lines."""

import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

from litpost.rollout.trajectory import Trajectory

_AS_THEY_ARE = ("row", "sample", "messages", "opening", "finished", "metrics", "extras", "error")


def json_lines(trajectories: Iterable[Trajectory], **shared: Any) -> Iterator[str]:
    for each in trajectories:
        grades = {
            name: {"score": _number(grade), "reasoning": grade.reasoning, "error": grade.error}
            for name, grade in each.grades.items()
        }
        record = {"reward": _number(each.reward), "grades": grades, "tokens": each.sampled_tokens}
        yield (
            json.dumps(shared | {name: getattr(each, name) for name in _AS_THEY_ARE} | record, default=str)
            + "\n"
        )


def _number(value: float) -> float | None:
    return None if math.isnan(value) else float(value)
