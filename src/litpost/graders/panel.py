"""Runs several graders on a batch and combines their scores."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal

import torch

from litpost.data import Row
from litpost.data.rows import Content
from litpost.errors import require, require_choice
from litpost.graders.calls import Attempt, Member
from litpost.graders.interface import Grade, Grader, GraderFunction
from litpost.hardware import beside_other_threads

DEFAULT_TIMEOUT = 300.0


class Panel:
    """Graders and their weights."""

    def __init__(
        self,
        graders: Sequence[Grader | GraderFunction],
        weights: Sequence[float] | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        require(isinstance(graders, Sequence), "graders must be a list of at least one grader.")
        require(0 < timeout < math.inf, f"timeout must be a number of seconds above 0; got {timeout}.")
        given = [1.0] * len(graders) if weights is None else list(weights)
        require(
            len(given) == len(graders) and all(map(math.isfinite, given)),
            f"grader_weights must hold one finite number for each grader; got {weights}.",
        )
        self.members: dict[str, Member] = {}
        for grader in graders:
            name, number = _name_of(grader), 1
            while (unique := name if number == 1 else f"{name}_{number}") in {*self.members, "environment"}:
                number += 1
            self.members[unique] = Member(unique, grader, timeout)
        self.weights = {name: weight for name, weight in zip(self.members, given, strict=True) if weight}

    def check(self, row: Row) -> None:
        for member in self.members.values():
            member.check(row)

    def place(self, device: torch.device, dtype: torch.dtype) -> None:
        for member in self.members.values():
            if isinstance(member.grader, Grader):
                member.grader.place(device, dtype)

    @beside_other_threads()
    def grade(self, keywords: Mapping[str, Any]) -> list[dict[str, Grade]]:
        """Each completion's grades. Async graders run together, while others take turns on this thread."""
        attempts: dict[str, Attempt] = {}
        try:
            for member in sorted(self.members.values(), key=lambda member: not member.is_async):
                attempts[member.name] = member.start(keywords)
            columns = {name: member.finish(attempts[name], keywords) for name, member in self.members.items()}
        finally:
            for attempt in attempts.values():
                attempt.cancel()
        return [
            {name: column[row] for name, column in columns.items()}
            for row in range(len(keywords["completions"]))
        ]

    def total(self, grades: Mapping[str, Grade], mean: bool = False) -> Grade:
        """The weighted sum of the scores given, or NaN if none has weight. It fails if any of those did."""
        scored = {name: weight for name, weight in self.weights.items() if not math.isnan(grades[name])}
        value = sum(weight * grades[name] for name, weight in scored.items())
        total = Grade(
            (value / sum(scored.values()) if mean else value) if scored else None,
            "\n".join(f"{name} gave {grade:g}. {grade.reasoning}".strip() for name, grade in grades.items()),
            next(filter(None, (grades[name].error for name in self.weights)), None),
            grades,
        )
        total.extras = {name: extra for grade in grades.values() for name, extra in grade.extras.items()}
        return total


class Combined(Grader):
    """The weighted mean or sum of other graders. One that does not apply drops out of the mean.

    Args:
        graders: Functions or `Grader` objects.
        weights: Each defaults to 1.
        reduction: How their scores become one.
        timeout: The deadline of each call, in seconds.
    """

    keeps_own_deadline = True

    def __init__(
        self,
        graders: list[Grader | GraderFunction],
        weights: list[float] | None = None,
        reduction: Literal["mean", "sum"] = "mean",
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        require_choice("reduction", reduction, ("mean", "sum"))
        self.graders, self.weights, self.reduction = graders, weights, reduction
        self._panel = Panel(graders, weights, timeout)
        require(self._panel.weights, "Combined needs a grader whose weight is not 0.")
        require(
            reduction == "sum" or min(self._panel.weights.values()) > 0, "A mean takes no negative weights."
        )

    def __call__(self, completions: Sequence[Content], **columns: Any) -> list[Grade]:
        rows = self._panel.grade({"completions": completions} | columns)
        return [self._panel.total(grades, self.reduction == "mean") for grades in rows]

    def check(self, row: Row) -> None:
        self._panel.check(row)

    def place(self, device: torch.device, dtype: torch.dtype) -> None:
        self._panel.place(device, dtype)


def _name_of(grader: Any) -> str:
    while isinstance(grader, partial):
        grader = grader.func
    return getattr(grader, "__name__", type(grader).__name__).strip("<>")
