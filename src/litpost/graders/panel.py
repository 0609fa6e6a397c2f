"""Runs several graders on a batch and combines their scores."""

import asyncio
import copy
import inspect
import math
import os
import threading
import traceback
from collections.abc import Awaitable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel

from litpost.data import Row
from litpost.errors import RowError, require
from litpost.graders.interface import Grader, GraderError, GraderFunction

KEYWORDS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


class Panel:
    """Graders and their weights. In every array of scores, NaN means unscored."""

    def __init__(
        self, graders: Sequence[Grader | GraderFunction], weights: Sequence[float] | None = None
    ) -> None:
        require(
            isinstance(graders, Sequence) and len(graders), "graders must be a list of at least one grader."
        )
        self.weights = np.ones(len(graders)) if weights is None else np.array(weights, dtype=np.float64)
        require(
            self.weights.shape == (len(graders),) and np.isfinite(self.weights).all(),
            f"grader_weights must hold one finite number for each grader; got {weights}.",
        )
        require(self.weights.any(), "grader_weights are all 0, so there would be no reward.")
        self.members: dict[str, _Member] = {}
        for grader in graders:
            name, number = _name_of(grader), 1
            while (unique := name if number == 1 else f"{name}_{number}") in self.members:
                number += 1
            self.members[unique] = _Member(unique, grader)

    def check(self, row: Row) -> None:
        for member in self.members.values():
            member.check(row)

    def place(self, device: torch.device, dtype: torch.dtype) -> None:
        for member in self.members.values():
            if isinstance(member.grader, Grader):
                member.grader.place(device, dtype)

    def scores(self, keywords: Mapping[str, Any]) -> NDArray[np.float64]:
        """[completions, graders]. Async graders run together, while the others take turns on this thread."""
        members = list(self.members.values())
        results: dict[_Member, Any] = {}
        try:
            for member in sorted(members, key=lambda member: not inspect.iscoroutinefunction(member.grader)):
                results[member] = member.start(keywords)
            return np.stack(
                [member.finish(results[member], len(keywords["completions"])) for member in members], 1
            )
        finally:
            for result in results.values():
                if isinstance(result, Future):
                    result.cancel()

    def rewards(self, scores: NDArray[np.float64]) -> NDArray[np.float64]:
        """The weighted sum of the scores given. With none given, or none that has weight, it is NaN."""
        scored = (~np.isnan(scores) & (self.weights != 0)).any(1)
        return np.where(scored, np.nansum(scores * self.weights, axis=1), np.nan)


class _Member:
    """One grader: gives it the keywords that it takes, and checks what it returns."""

    def __init__(self, name: str, grader: Grader | GraderFunction) -> None:
        require(
            callable(grader) and not isinstance(grader, PreTrainedModel),
            f"A grader must be a function or a Grader; got {grader!r:.60}. Wrap a model in RewardModel.",
        )
        require(not inspect.isclass(grader), f"The grader {name} is a class. Pass an instance: {name}(...).")
        self.name = name
        self.grader = grader
        parameters = inspect.signature(grader).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        self.required = [each.name for each in named if each.default is each.empty]
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self.taken = None if takes_all else {each.name for each in named}

    def check(self, row: Row) -> None:
        for name in self.required:
            if name not in KEYWORDS and name not in row:
                raise RowError(
                    f"the grader {self.name} takes {name!r}, which is neither one of its columns "
                    f"({', '.join(map(repr, row)) or 'none'}) nor one of {', '.join(KEYWORDS)}"
                )
        if isinstance(self.grader, Grader):
            with self._blamed(passing=RowError):
                self.grader.check(row)

    def start(self, keywords: Mapping[str, Any]) -> Any:
        taken = {
            name: _copied(value, deeply=name in ("prompts", "completions", "completion_ids"))
            for name, value in keywords.items()
            if self.taken is None or name in self.taken
        }
        with self._blamed():
            result = self.grader(**taken)
        if inspect.isawaitable(result):
            return asyncio.run_coroutine_threadsafe(_awaited(result), _event_loop(os.getpid()))
        return result

    def finish(self, result: Any, count: int) -> NDArray[np.float64]:
        if isinstance(result, Future):
            with self._blamed():
                result = result.result()
        if hasattr(result, "tolist"):  # An array or tensor, which from a reward model is [completions, 1].
            result = (result[:, 0] if result.shape[1:] == (1,) else result).tolist()
        if not isinstance(result, list | tuple):
            raise GraderError(
                f"The grader {self.name} must return a list of scores, not {type(result).__name__}."
            )
        if len(result) != count:
            raise GraderError(
                f"The grader {self.name} returned {len(result)} scores for {count} completions."
            )
        return np.array([self._number(score) for score in result], dtype=np.float64)

    def _number(self, score: Any) -> float:
        if score is None:
            return math.nan
        if not hasattr(score, "__float__") or math.isinf(score):
            raise GraderError(
                f"The grader {self.name} returned {score!r}; a score is a finite number or None."
            )
        return float(score)

    @contextmanager
    def _blamed(self, passing: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        try:
            yield
        except passing:
            raise
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            hint = " A row with a string prompt gives string completions, not messages."
            raise GraderError(
                f"The grader {self.name} raised {type(error).__name__}: {error} "
                f"(in {place.name}, {place.filename}, line {place.lineno})."
                + (hint if "string indices" in str(error) else "")
            ) from error


def _copied(value: Any, deeply: bool) -> Any:
    """So that a grader which edits what it is given changes neither the data nor another's view."""
    if not isinstance(value, list):
        return value
    return [copy.deepcopy(each) if deeply else each for each in value]


def _name_of(grader: Any) -> str:
    while isinstance(grader, partial):
        grader = grader.func
    return getattr(grader, "__name__", type(grader).__name__).strip("<>")


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


@cache
def _event_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """One loop for the life of a process, since clients bind to theirs. A notebook's own is already busy."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="litpost-graders", daemon=True).start()
    return loop
