"""Graders that compare a reply with a column of its row."""

from abc import abstractmethod
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from litpost.data import Row
from litpost.data.chat import Message
from litpost.data.rows import without_reasoning
from litpost.errors import RowError, require
from litpost.graders.interface import Grade, Grader, Scores, reply_text
from litpost.graders.numbers import final_number, stated_number


class ColumnCheck(Grader):
    """1 if the reply matches the row's answer, else 0. A null answer leaves the sample unscored."""

    def __init__(self, column: str) -> None:
        self.column = column

    def __call__(self, completions: Sequence[str | list[Message]], **columns: Any) -> Scores:
        return [
            None if answer is None else self.grade(reply_text(completion), answer)
            for completion, answer in zip(completions, columns[self.column], strict=True)
        ]

    def grade(self, reply: str, answer: Any) -> Grade:
        is_right = self.matches(without_reasoning(reply), answer)
        return Grade(is_right, f"The reply {'matches' if is_right else 'does not match'} {answer!r:.100}.")

    def check(self, row: Row) -> None:
        self.require_column(row, self.column)
        if row[self.column] is not None:
            self.matches("", row[self.column])

    @abstractmethod
    def matches(self, reply: str, answer: Any) -> bool:
        """Raises `RowError` if no reply could be compared with `answer`."""


class ExactMatch(ColumnCheck):
    """1 if the whole reply is the row's answer, or one of a list of answers. Outer whitespace is ignored.

    Args:
        column: The column that holds the answer.
        ignore_case: Accept any letter case.
        allow_full_stop: Accept a full stop after the answer.
    """

    def __init__(
        self, column: str = "answer", ignore_case: bool = False, allow_full_stop: bool = False
    ) -> None:
        super().__init__(column)
        self.ignore_case = ignore_case
        self.allow_full_stop = allow_full_stop

    def matches(self, reply: str, answer: Any) -> bool:
        answers = answer if isinstance(answer, list | tuple) else [answer]
        if not answers or not all(isinstance(each, str | int | float) for each in answers):
            raise RowError(f"ExactMatch needs text, a number or a list of them in {self.column!r}")
        reply = self._normalised(reply)
        forms = {reply, reply.removesuffix(".")} if self.allow_full_stop else {reply}
        # A column of whole numbers with a gap in it is read as floats.
        answers = [
            *answers,
            *(int(each) for each in answers if isinstance(each, float) and each.is_integer()),
        ]
        return any(self._normalised(str(each)) in forms for each in answers)

    def _normalised(self, text: str) -> str:
        return text.strip().casefold() if self.ignore_case else text.strip()


class NumericAnswer(ColumnCheck):
    """1 if the reply's final number is the row's.

    The final number is the one marked by the last `####`, `\\boxed{}` or `<answer>`, or else the last one.

    Args:
        column: The column that holds the answer: a number, or text that has only one or marks it.
        tolerance: The largest difference accepted, as a fraction of the answer.
    """

    def __init__(self, column: str = "answer", tolerance: float = 0.0) -> None:
        super().__init__(column)
        require(tolerance >= 0, f"tolerance must not be negative; got {tolerance}.")
        self.tolerance = tolerance

    def matches(self, reply: str, answer: Any) -> bool:
        expected = stated_number(str(answer)) if isinstance(answer, str | int | float) else None
        if expected is None:
            raise RowError(
                f"NumericAnswer finds no single plain number in {self.column!r}: {str(answer)[:60]!r}"
            )
        found = final_number(reply)
        return found is not None and abs(found - expected) <= Fraction(str(self.tolerance)) * abs(expected)
