"""Conversations as a reactive model meets them: one query and its answer at a time."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from transformers import PreTrainedTokenizerBase

from litpost.data.chat import Message
from litpost.data.rows import Row, as_turns, content_in, has, messages_in, no_layout, string_in
from litpost.data.sequences import Ids, TokenSequence, as_ids
from litpost.errors import RowError, require


class Markers(NamedTuple):
    pad: str = "<|pad|>"
    start: str = "<|start|>"
    query: str = "<|query|>"
    end: str = "<|end|>"
    answer: str = "<|answer|>"
    mask: str = "<|mask|>"


MARKERS = Markers()
TEMPLATE = (
    "{% for each in messages %}"
    "{% if each.role == 'user' %}<|start|><|query|>{{ each.content }}"
    "{% elif each.role == 'assistant' %}<|answer|>{{ each.content }}<|end|>"
    "{% else %}{{ raise_exception('A reactive model takes only user and assistant messages') }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|answer|>{% endif %}"
)


def interactions_in(row: Row) -> list[Row]:
    """Each has a `query` and an `answer`, and may have other columns for graders."""
    if has(row, "query"):
        later = row.get("interactions") or []
        if not isinstance(later, list | tuple) or not all(isinstance(each, Mapping) for each in later):
            raise RowError("'interactions' must be a list of objects, each with a 'query' and an 'answer'")
        found = [{name: row.get(name) for name in ("query", "answer")}, *later]
        for each in found:
            if not has(each, "query", "answer"):
                raise no_layout(each, "a 'query' and an 'answer' in each interaction")
            string_in(each, "query"), string_in(each, "answer")
        return found
    if has(row, "prompt", "completion"):
        messages = [
            *as_turns(content_in(row, "prompt"), "user"),
            *as_turns(content_in(row, "completion"), "assistant"),
        ]
    elif has(row, "messages"):
        messages = messages_in(row, "messages")
    else:
        raise no_layout(row, "'query' and 'answer', 'messages', or 'prompt' and 'completion'")
    if [each["role"] for each in messages] != ["user", "assistant"] * (len(messages) // 2):
        raise RowError(
            "its messages must be the user's and the assistant's in turn, and end with the assistant's"
        )
    if any(each.get("tool_calls") for each in messages):
        raise RowError("it has tool calls, which a reactive model does not make")
    return [
        {"query": query["content"], "answer": answer["content"]}
        for query, answer in zip(messages[::2], messages[1::2], strict=True)
    ]


def is_plain_text(row: Row) -> bool:
    return has(row, "text") and not any(has(row, name) for name in ("query", "messages", "prompt"))


def texts_in(row: Row) -> list[str]:
    if is_plain_text(row):
        return [string_in(row, "text")]
    return [each[name] for each in interactions_in(row) for name in ("query", "answer")]


def as_messages(interaction: Row) -> list[Message]:
    return [
        {"role": "user", "content": interaction["query"]},
        {"role": "assistant", "content": interaction["answer"]},
    ]


@dataclass(frozen=True)
class InteractionFormat:
    """What `TEMPLATE` writes, except that a marker in someone's text stays text."""

    tokenizer: PreTrainedTokenizerBase

    @cached_property
    def ids(self) -> dict[str, int]:
        known = self.tokenizer.get_added_vocab()
        require(set(MARKERS) <= set(known), "A reactive model needs the tokenizer that it was made with.")
        return {name: known[marker] for name, marker in MARKERS._asdict().items()}

    def words(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RowError("its text holds half of a Unicode surrogate pair") from None
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def query(self, text: str) -> Ids:
        return as_ids([self.ids["start"], self.ids["query"], *self.words(text), self.ids["answer"]])

    def interaction(self, query: str, answer: str) -> TokenSequence:
        """The answer and its end are trained."""
        return TokenSequence.of_completion(self.query(query), [*self.words(answer), self.ids["end"]])

    def text(self, text: str) -> TokenSequence:
        return TokenSequence.of_completion([self.ids["start"]], [*self.words(text), self.ids["end"]])

    def closed(self, ids: Ids) -> Ids:
        """A sampled interaction as it is written to the memory: ended, even if it was cut off."""
        return ids if ids[-1] == self.ids["end"] else np.append(ids, as_ids([self.ids["end"]]))

    def is_word(self, ids: Ids) -> np.ndarray:
        return ~np.isin(ids, list(self.ids.values()))


@dataclass(frozen=True, eq=False)
class Conversation:
    """A sequence for each interaction.

    Attributes:
        texts: Each interaction as the row has it.
        columns: The row's other columns.
        answer_room: The tokens that must fit after each follow-up's query, if answers will be sampled.
    """

    sequences: list[TokenSequence]
    texts: list[Row]
    columns: Row
    answer_room: int = 0

    @classmethod
    def from_row(
        cls, row: Row, form: InteractionFormat, follow_ups: int | None = None, answer_room: int = 0
    ) -> Self:
        """With `follow_ups`, the opening and exactly that many more."""
        texts = interactions_in(row)
        if follow_ups is not None and len(texts) <= follow_ups:
            raise RowError(f"it has {len(texts) - 1} interactions after its opening, and needs {follow_ups}")
        texts = texts if follow_ups is None else texts[: follow_ups + 1]
        sequences = [form.interaction(each["query"], each["answer"]) for each in texts]
        own = ("query", "answer", "interactions", "messages", "prompt", "completion")
        return cls(
            sequences, texts, {name: each for name, each in row.items() if name not in own}, answer_room
        )

    def query(self, turn: int) -> Ids:
        return self.sequences[turn].ids[~self.sequences[turn].trained]

    @property
    def length(self) -> int:
        """Of the longest interaction. A conversation may have any number."""
        return max(self._sampled_length, *(len(each.ids) for each in self.sequences))

    @property
    def _sampled_length(self) -> int:
        queries = (len(self.query(turn)) for turn in range(1, len(self.sequences)))
        return self.answer_room and max(queries) + self.answer_room

    def truncated(self, max_length: int) -> Self | None:
        starts = [each.truncated(max_length) for each in self.sequences]
        is_usable = self._sampled_length <= max_length and any(each.target_count for each in starts)
        return replace(self, sequences=starts) if is_usable else None
