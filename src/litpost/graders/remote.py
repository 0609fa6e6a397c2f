"""A grader that is a service."""

import math
from collections.abc import Sequence
from typing import Any

from litpost.data import Row
from litpost.data.rows import Content
from litpost.graders.cases import Case, cases_of
from litpost.graders.interface import Grade, Grader
from litpost.graders.service import Service, ServiceError


class Remote(Grader):
    """Posts `{"turns": ..., "metadata": ...}` to `/score`, and reads `reward` and `metadata.reason`.

    Args:
        url: The service's address, without `/score`.
        columns: The columns to send as metadata. Defaults to all.
        key_variable: The environment variable that holds its bearer token.
        concurrency: The most requests at once, from each rank.
        timeout: The deadline of one request, in seconds.
        attempts: How often to try one, in all.
    """

    keeps_own_deadline = True

    def __init__(
        self,
        url: str,
        columns: list[str] | None = None,
        key_variable: str | None = None,
        concurrency: int = 32,
        timeout: float = 120.0,
        attempts: int = 4,
    ) -> None:
        self.columns = columns
        self._service = Service(url, key_variable, concurrency, timeout, attempts)

    def check(self, row: Row) -> None:
        for column in self.columns or ():
            self.require_column(row, column)

    async def __call__(self, completions: Sequence[Content], **columns: Any) -> list[Grade]:
        payloads = [self._payload(case) for case in cases_of(completions, columns)]
        return [_grade(answer) for answer in await self._service.post_all("/score", payloads)]

    def _payload(self, case: Case) -> dict[str, Any]:
        names = case.row if self.columns is None else self.columns
        return {"turns": case.turns, "metadata": {name: case.row[name] for name in names}}


def _grade(answer: Any) -> Grade:
    if isinstance(answer, ServiceError):
        return Grade(None, error=str(answer))
    reward = answer.get("reward", "") if isinstance(answer, dict) else ""
    if reward is not None and not (isinstance(reward, int | float) and abs(reward) < math.inf):
        return Grade(None, error=f"its answer has no finite 'reward': {answer!r:.200}")
    details = answer.get("metadata")
    return Grade(reward, str(details.get("reason", "")) if isinstance(details, dict) else "")
