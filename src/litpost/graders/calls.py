"""Calling one grader: its keywords, its deadline, and which samples a failure belongs to."""

import copy
import inspect
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedModel

from litpost.data import Row
from litpost.deadlines import Pending, account_of, deadline, in_background
from litpost.errors import RowError, UsageError, printable, require
from litpost.graders.interface import Grade, Grader, GraderError, GraderFunction

KEYWORDS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
# After this many samples in a row have each run out of time, the grader is taken to be down.
_MOST_TIMEOUTS = 3
_GOLDEN_RATIO = 0.618034


class Attempt:
    """One call. What it logs counts only if it succeeds."""

    def __init__(self) -> None:
        self.result: Any = None
        self.error: Exception | None = None
        self.metrics: list[tuple[str, float]] = []
        self.extras: dict[str, Sequence[Any]] = {}

    def wait(self) -> Exception | None:
        """Its error, once it has ended. A broken contract is no failure to work around."""
        if isinstance(self.result, Pending) and self.error is None:
            try:
                self.result = self.result.result()
            except Exception as error:
                self.error = error
        if isinstance(self.error, GraderError):
            raise self.error
        return self.error

    def cancel(self) -> None:
        if isinstance(self.result, Pending):
            self.result.future.cancel()


class Member:
    def __init__(self, name: str, grader: Grader | GraderFunction, timeout: float) -> None:
        require(
            callable(grader) and not isinstance(grader, PreTrainedModel),
            f"A grader must be a function or a Grader; got {grader!r:.60}. Wrap a model in RewardModel.",
        )
        require(not inspect.isclass(grader), f"The grader {name} is a class. Pass an instance: {name}(...).")
        self.name = name
        self.grader = grader
        self.timeout = None if getattr(grader, "keeps_own_deadline", False) else timeout
        self.is_async = any(map(inspect.iscoroutinefunction, (grader, type(grader).__call__)))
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
        try:
            if isinstance(self.grader, Grader):
                self.grader.check(row)
        except UsageError:
            raise
        except Exception as error:
            raise GraderError(self._account(error)) from error

    def start(self, keywords: Mapping[str, Any]) -> Attempt:
        attempt = Attempt()
        logging = {"log_metric": lambda name, value: attempt.metrics.append((name, value))}
        logging["log_extra"] = lambda name, values: attempt.extras.update({name: values})
        taken = {
            name: _copied(value, deeply=name in ("prompts", "completions", "completion_ids"))
            for name, value in (dict(keywords) | logging).items()
            if self.taken is None or name in self.taken
        }
        try:
            with deadline(self.timeout):
                attempt.result = self.grader(**taken)
        except Exception as error:
            attempt.error = error
        if inspect.isawaitable(attempt.result):
            # Our own deadlines must not wait on a loop that a user's code may block.
            loop = {"owner": "litpost"} if self.timeout is None else {}
            attempt.result = Pending(in_background(attempt.result, self.timeout, **loop), self.timeout)
        return attempt

    def finish(self, attempt: Attempt, keywords: Mapping[str, Any]) -> list[Grade]:
        """A batch that fails is tried again, then sample by sample, so that only those at fault are lost."""
        if (error := attempt.wait()) is None:
            return self._grades(attempt, keywords)
        count = len(keywords["completions"])
        if not isinstance(error, TimeoutError) and (again := self.start(keywords)).wait() is None:
            grades = self._grades(again, keywords)
        else:
            grades = self._one_by_one(keywords) if count > 1 else [Grade(None, error=self._account(error))]
        if not any(grade.error for grade in grades):
            warnings.warn(printable(f"{self._account(error)} It worked when called again."), stacklevel=1)
        return grades

    def _one_by_one(self, keywords: Mapping[str, Any]) -> list[Grade]:
        rows = range(len(keywords["completions"]))
        singles = [
            {name: [value[row]] if isinstance(value, list) else value for name, value in keywords.items()}
            for row in rows
        ]
        attempts: dict[int, Attempt] = {}
        for row in sorted(rows, key=lambda row: row * _GOLDEN_RATIO % 1):  # Neighbours fail alike.
            latest = list(attempts.values())[-_MOST_TIMEOUTS:]
            is_down = sum(isinstance(each.error, TimeoutError) for each in latest) == _MOST_TIMEOUTS
            attempts[row] = latest[-1] if is_down else self.start(singles[row])
        return [
            Grade(None, error=self._account(error))
            if (error := attempts[row].wait())
            else self._grades(attempts[row], singles[row])[0]
            for row in rows
        ]

    def _grades(self, attempt: Attempt, keywords: Mapping[str, Any]) -> list[Grade]:
        result, count = attempt.result, len(keywords["completions"])
        if hasattr(result, "tolist"):  # An array or tensor, which from a reward model is [completions, 1].
            result = (result[:, 0] if result.shape[1:] == (1,) else result).tolist()
        if not isinstance(result, list | tuple):
            raise GraderError(
                f"The grader {self.name} must return a list of scores, not {type(result).__name__}."
            )
        for kind, values in {"scores": result, **attempt.extras}.items():
            if len(values) != count:
                raise GraderError(
                    f"The grader {self.name} returned {len(values)} {kind} for {count} completions."
                )
        grades = [self._grade(score) for score in result]
        for row, grade in enumerate(grades):
            grade.extras = grade.extras | {name: values[row] for name, values in attempt.extras.items()}
        for metric in attempt.metrics if "log_metric" in keywords else ():
            keywords["log_metric"](*metric)
        return grades

    def _grade(self, score: Any) -> Grade:
        if score is not None and (not hasattr(score, "__float__") or math.isinf(score)):
            raise GraderError(
                f"The grader {self.name} returned {score!r}; a score is a finite number or None."
            )
        if not isinstance(score, Grade):
            return Grade(None if score is None else float(score))
        grade = copy.copy(score)
        if grade.error and not grade.parts:
            grade.error = f"The grader {self.name} failed: {grade.error}"
        return grade

    def _account(self, error: Exception) -> str:
        hint = " A row with a string prompt gives string completions, not messages."
        return f"The grader {self.name} raised {account_of(error)}." + (
            hint if "string indices" in str(error) else ""
        )


def _copied(value: Any, deeply: bool) -> Any:
    """So that a grader which edits what it is given changes neither the data nor another's view."""
    if not isinstance(value, list):
        return value
    return [copy.deepcopy(each) if deeply else each for each in value]
