"""A grader's keywords, sample by sample."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from litpost.data.chat import Message
from litpost.data.rows import Content, as_turns, without_reasoning
from litpost.graders.calls import KEYWORDS


@dataclass(frozen=True)
class Case:
    """One conversation, and the other columns of its row.

    Attributes:
        turns: All of it.
        context: The turns before the assistant's last.
        request: The last thing that the user said in those.
        reply: The assistant's last turn, without its thinking.
    """

    turns: list[Message]
    context: list[Message]
    request: str
    reply: str
    row: dict[str, Any]


def cases_of(completions: Sequence[Content], keywords: Mapping[str, Any]) -> list[Case]:
    columns = {name: values for name, values in keywords.items() if name not in (*KEYWORDS, "environments")}
    cases = []
    for index, (prompt, completion) in enumerate(zip(keywords["prompts"], completions, strict=True)):
        turns = as_turns(prompt, "user") + as_turns(completion, "assistant")
        last = max(at for at, turn in enumerate(turns) if turn["role"] == "assistant")
        request = next((turn["content"] for turn in reversed(turns[:last]) if turn["role"] == "user"), "")
        row = {name: values[index] for name, values in columns.items()}
        cases.append(Case(turns, turns[:last], request, without_reasoning(turns[last]["content"]), row))
    return cases
