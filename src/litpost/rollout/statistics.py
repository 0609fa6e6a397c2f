"""The figures of a rollout, by the names that they are logged under."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from litpost.graders import Grade
from litpost.rollout.trajectory import Trajectory


def per_sample(trajectories: Sequence[Trajectory], has_environment: bool) -> dict[str, list[float]]:
    """Each name's values, of which the mean is logged."""
    values: dict[str, list[float]] = defaultdict(list)

    def add(name: str, suffix: str, value: float, error: str | None) -> None:
        values[name + suffix] += [] if math.isnan(value) else [float(value)]
        values[f"unscored{suffix}"].append(math.isnan(value) and not error)
        values[f"failed{suffix}"].append(bool(error))

    for each in trajectories:
        add("reward", "", each.reward, each.error)
        for name, grade in _flattened(each.grades):
            add("reward", f"/{name}", grade, grade.error)
        if each.turn_lengths:
            values["completion_tokens"].append(each.sampled_tokens)
            values["truncated"].append(not each.finished)
        if has_environment and not each.error:
            values["reward/environment"].append(sum(each.turn_scores))
            values["turns"].append(len(each.turn_scores))
            values["out_of_turns"].append(each.out_of_turns)
            for name, value in each.metrics.items():
                values[f"environment/{name}"].append(value)
    return values


def spreads(values: Mapping[str, list[float]]) -> dict[str, float]:
    """The standard deviation and the range of the reward, and of each grader's scores."""
    return {
        name.replace("reward", f"reward_{kind}", 1): float(function(scores))
        for name, scores in values.items()
        if name.partition("/")[0] == "reward" and scores
        for kind, function in (("std", np.std), ("min", min), ("max", max))
    }


def _flattened(grades: Mapping[str, Grade]) -> Iterator[tuple[str, Grade]]:
    for name, grade in grades.items():
        yield name, grade
        yield from ((f"{name}/{part}", each) for part, each in _flattened(grade.parts))
