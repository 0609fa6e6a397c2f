"""Tokenised rows: what to imitate, and what to sample replies to."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, Self

from litpost.data.chat import ChatFormat
from litpost.data.exchanges import Exchange
from litpost.data.interactions import as_messages, interactions_in
from litpost.data.rows import Content, Row, has, messages_in, no_layout, prompt_in, tools_in
from litpost.data.sequences import Ids, TokenSequence
from litpost.data.token_rows import token_sequences
from litpost.errors import RowError, UsageError

CANNOT_TRUNCATE_PROMPTS = "A prompt cannot be truncated without changing its question. Use long_rows: skip."


class Example(Protocol):
    """A tokenised row."""

    @property
    def length(self) -> int: ...

    def truncated(self, max_length: int) -> Self | None:
        """The start of the example, or None if nothing in that start is trained."""


@dataclass(frozen=True, eq=False)
class Demonstration:
    """A conversation or text to imitate."""

    sequences: list[TokenSequence]

    @classmethod
    def from_row(cls, row: Row, chat: ChatFormat) -> Self:
        if row.get("label") in (False, 0) and (has(row, "completion") or has(row, "messages")):
            raise RowError("its 'label' says that it is not to be imitated. Use KTO, or rename that column")
        if exchange := Exchange.from_row(row, chat):
            return cls.of(exchange, chat)
        if not has(row, "input_ids"):
            raise no_layout(row, "'messages', 'prompt' and 'completion', or 'text' without those")
        if not (sequences := token_sequences(row, chat.vocabulary_size)):
            raise RowError("none of its tokens is labelled")
        return cls(sequences)

    @classmethod
    def of(cls, exchange: Exchange, chat: ChatFormat) -> Self:
        sequences = exchange.trained(chat)
        if not any(sequence.target_count for sequence in sequences):
            raise RowError("it has no assistant turn or text to train on")
        return cls(sequences)

    @property
    def target_count(self) -> int:
        return sum(sequence.target_count for sequence in self.sequences)

    @property
    def length(self) -> int:
        return max(len(sequence.ids) for sequence in self.sequences)

    def truncated(self, max_length: int) -> Self | None:
        starts = [each.truncated(max_length) for each in self.sequences]
        sequences = [sequence for sequence in starts if sequence.target_count]
        return type(self)(sequences) if sequences else None


@dataclass(frozen=True, eq=False)
class Prompt:
    """Something to sample replies to, and the row's other columns for the graders.

    `memory` is a reactive model's, from which it answers `ids`.
    """

    ids: Ids
    content: Content
    columns: Row
    memory: Any = None

    @classmethod
    def from_row(cls, row: Row, chat: ChatFormat) -> Self:
        content = prompt_in(row)
        ids = chat.prompt(content, tools_in(row))
        if not len(ids) or (isinstance(content, str) and not content.strip()):
            raise RowError("its prompt is empty")
        return cls(ids, content, {name: value for name, value in row.items() if name != "prompt"})

    @property
    def row(self) -> Row:
        return ({"prompt": self.content} if self.content else {}) | dict(self.columns)

    @property
    def length(self) -> int:
        return len(self.ids)

    def truncated(self, max_length: int) -> Self:
        raise UsageError(CANNOT_TRUNCATE_PROMPTS)


def as_prompt_row(row: Row) -> Row:
    """A conversation or a pair without its last reply, which graders get as `completion`."""
    if has(row, "query", "answer") and not has(row, "prompt"):
        interactions = interactions_in(row)
        row = {
            **row,
            **interactions[-1],
            "messages": [each for turn in interactions for each in as_messages(turn)],
        }
    name = "messages" if has(row, "messages") else "chosen"
    if has(row, "prompt") or not isinstance(row.get(name), list | tuple):
        reply = row.get(name)
        reply = (
            reply[-1].get("content")
            if isinstance(reply, list | tuple) and reply and isinstance(reply[-1], Mapping)
            else reply
        )
        return {**row, "completion": reply} if reply and not has(row, "completion") else row
    *prompt, last = messages_in(row, name)
    is_reply = prompt and last["role"] == "assistant"
    reply = row["completion"] if has(row, "completion") else last["content"]
    return {**row, "completion": reply, "prompt": prompt} if is_reply else row
