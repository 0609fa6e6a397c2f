"""Judges for answering from documents. Each gives the share of some items that pass."""

import re
from functools import cache
from typing import Any

from pydantic import BaseModel, Field, create_model

from litpost.data import Row
from litpost.errors import RowError
from litpost.graders.cases import Case
from litpost.graders.interface import Grade
from litpost.graders.judges.base import Judge, JudgeSource, material
from litpost.graders.judges.structured import Answer, Ask, form_of

_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\b\d\.)(?<!\b\w\.\w\.)\s+|(?<=[\u3002\uff01\uff1f])|\n")


class _ShareJudge(Judge):
    def _ask(self, question: str, items: list[str], **context: Any) -> Ask | Grade:
        if not items:
            return Grade(0.0, "The reply is empty.")
        output = _verdicts(len(items))
        task = f"For each of the {len(items)} items, in order, answer true or false: {question}"
        return Ask(
            "\n\n".join([task, material(**context, items=dict(enumerate(items, 1))), form_of(output)]), output
        )

    def grade(self, answer: Answer) -> Grade:
        verdicts = answer.value.verdicts
        return Grade(
            sum(verdicts) / len(verdicts), f"{sum(verdicts)} of {len(verdicts)}. {answer.value.reasoning}"
        )

    def _check_documents(self, row: Row, column: str) -> None:
        self.require_column(row, column)
        if not (documents := _documents(row[column])) or not all(isinstance(each, str) for each in documents):
            raise RowError(f"{type(self).__name__} needs a text, or a list of at least one, in {column!r}")


class Faithfulness(_ShareJudge):
    """The share of the reply's sentences that the source supports.

    Args:
        model: A `LocalModel` or an `Endpoint`. A Hub name or a folder stands for a `LocalModel`.
        column: The column that holds the documents. By default the source is the conversation.
    """

    def __init__(self, model: JudgeSource, column: str | None = None) -> None:
        super().__init__(model)
        self.column = column

    def check(self, row: Row) -> None:
        if self.column is not None:
            self._check_documents(row, self.column)

    def ask(self, case: Case) -> Ask | Grade:
        source = case.context if self.column is None else _documents(case.row[self.column])
        return self._ask(
            "does the source state it, or directly imply it?", sentences(case.reply), source=source
        )


class AnswerRelevancy(_ShareJudge):
    """The share of the reply's sentences that bear on the user's request."""

    def ask(self, case: Case) -> Ask | Grade:
        return self._ask("does it help to answer the request?", sentences(case.reply), request=case.request)


class ContextRelevancy(_ShareJudge):
    """The share of the row's documents that bear on the user's request. The reply plays no part.

    Args:
        model: A `LocalModel` or an `Endpoint`. A Hub name or a folder stands for a `LocalModel`.
        column: The column that holds the documents.
    """

    def __init__(self, model: JudgeSource, column: str = "documents") -> None:
        super().__init__(model)
        self.column = column

    def check(self, row: Row) -> None:
        self._check_documents(row, self.column)

    def ask(self, case: Case) -> Ask | Grade:
        documents = _documents(case.row[self.column])
        return self._ask(
            "does it hold anything that helps to answer the request?", documents, request=case.request
        )


def sentences(text: str) -> list[str]:
    return [part.strip() for part in _SENTENCE_END.split(text) if part.strip()]


def _documents(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


@cache
def _verdicts(count: int) -> type[BaseModel]:
    verdicts = (list[bool], Field(min_length=count, max_length=count, description=f"exactly {count}"))
    return create_model(
        "Verdicts", reasoning=(str, Field(description="your reasons, briefly")), verdicts=verdicts
    )
