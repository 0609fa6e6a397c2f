"""Mathematical equivalence, by math-verify."""

import logging
from functools import lru_cache
from typing import Any

import numpy as np

from litpost.deadlines import deadline
from litpost.errors import RowError, require
from litpost.graders.checks import ColumnCheck
from litpost.graders.interface import Grade


class MathEquivalence(ColumnCheck):
    """1 if the reply's final expression equals the row's: 1/2 is 0.5, and $x+x$ is $2x$.

    Args:
        column: The column that holds the answer: a number, LaTeX, or a solution that boxes or marks it.
        timeout: The seconds that one comparison may take. A later one is a failure, not a 0.
    """

    keeps_own_deadline = True

    def __init__(self, column: str = "answer", timeout: float = 10.0) -> None:
        super().__init__(column)
        require(timeout > 0, f"timeout must be above 0; got {timeout}.")
        self.timeout = timeout
        # Its own deadlines work only on the main thread, and turn into a wrong answer. It warns without them.
        for name in ("math_verify.parser", "math_verify.grader"):
            logging.getLogger(name).addFilter(_is_not_about_timeouts)
        _parsed("$1$")  # Its slow import must not count against a deadline.

    def grade(self, reply: str, answer: Any) -> Grade:
        try:
            with deadline(self.timeout):
                return super().grade(reply, answer)
        except TimeoutError as error:
            return Grade(None, error=str(error))

    def matches(self, reply: str, answer: Any) -> bool:
        from math_verify import verify

        if isinstance(answer, float):
            answer = np.format_float_positional(answer, trim="-")  # In 1e-05, e would be Euler's number.
        if not isinstance(answer, str | int | float) or not (expected := _gold(str(answer))):
            raise RowError(f"MathEquivalence finds no expression in {self.column!r}: {str(answer)[:60]!r}")
        return verify(expected, _parsed(reply), timeout_seconds=None)


def _parsed(text: str) -> list[Any]:
    from math_verify import parse

    return parse(text, parsing_timeout=None)


@lru_cache(maxsize=4096)
def _gold(text: str) -> list[Any]:
    """Bare LaTeX is wrapped, or only a number in it would be read."""
    text = text.rpartition("####")[2].strip()
    is_marked = any(mark in text.replace("\\$", "") for mark in ("$", "\\boxed", "\\(", "\\["))
    return _parsed(text if is_marked else f"${text}$")


def _is_not_about_timeouts(record: logging.LogRecord) -> bool:
    return "Timeout is disabled" not in str(record.msg)
