"""Examples that judge replies: in pairs, by a label or by a score."""

from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Self

import numpy as np

from litpost.data.chat import ChatFormat
from litpost.data.examples import Demonstration
from litpost.data.exchanges import Exchange
from litpost.data.rows import Row, has, no_layout, number_in
from litpost.data.sequences import TokenSequence, shared_length
from litpost.errors import RowError, UsageError

CANNOT_TRUNCATE_SCORED = (
    "A score is read at the end of a row, so rows cannot be truncated. Use long_rows: skip."
)


@dataclass(frozen=True, eq=False)
class Pair:
    """A chosen and a rejected reply to one prompt."""

    chosen: Demonstration
    rejected: Demonstration

    @classmethod
    def from_row(cls, row: Row, chat: ChatFormat) -> Self:
        if not has(row, "chosen", "rejected"):
            raise no_layout(row, "'chosen' and 'rejected'")
        chosen, rejected = Exchange.pair_from_row(row, chat)
        if not (_starts_at_reply(chosen) and _starts_at_reply(rejected)):
            start = _prompt_length(chosen, rejected)
            chosen, rejected = replace(chosen, reply_start=start), replace(rejected, reply_start=start)
        sides = [Demonstration.of(side, chat).sequences for side in (chosen, rejected)]
        # A token may span the prompt's end on one side only. Both must be scored from the same context.
        first, second = sides[0][0], sides[1][0]
        start = min(
            shared_length(first.ids, second.ids), first.target_positions[0], second.target_positions[0]
        )
        if not start:
            raise RowError("'chosen' and 'rejected' differ from their first token, so it has no prompt")
        return cls(*(Demonstration([_trained_from(side[0], start), *side[1:]]) for side in sides))

    @property
    def sequences(self) -> list[TokenSequence]:
        return self.chosen.sequences + self.rejected.sequences

    @property
    def is_tie(self) -> bool:
        return _are_same(self.chosen.sequences, self.rejected.sequences)

    @property
    def length(self) -> int:
        return max(self.chosen.length, self.rejected.length)

    def truncated(self, max_length: int) -> Self | None:
        chosen, rejected = self.chosen.truncated(max_length), self.rejected.truncated(max_length)
        return type(self)(chosen, rejected) if chosen and rejected else None


def _are_same(first: list[TokenSequence], second: list[TokenSequence]) -> bool:
    return [each.ids.tobytes() for each in first] == [each.ids.tobytes() for each in second]


def _starts_at_reply(side: Exchange) -> bool:
    content, start = side.content, side.reply_start
    return start > 0 and (isinstance(content, str) or content[start]["role"] == "assistant")


def _prompt_length(chosen: Exchange, rejected: Exchange) -> int:
    """The characters or messages that two whole texts or conversations share before their replies."""
    if isinstance(chosen.content, str) or isinstance(rejected.content, str):
        return len(commonprefix([str(chosen.content), str(rejected.content)]))
    turns = list(zip(chosen.content, rejected.content, strict=False))
    start = next((index for index, (one, other) in enumerate(turns) if one != other), len(turns) - 1)
    if not start:
        raise RowError("it has no 'prompt', and 'chosen' and 'rejected' do not start with the same messages")
    if any(message["role"] != "assistant" for message in turns[start]):
        raise RowError("'chosen' and 'rejected' must be the same up to an assistant turn that both have")
    return start


def _trained_from(sequence: TokenSequence, start: int) -> TokenSequence:
    trained = sequence.trained.copy()
    trained[start : sequence.target_positions[0]] = True
    return TokenSequence(sequence.ids, trained)


@dataclass(frozen=True, eq=False)
class Feedback:
    """Replies to one prompt, and whether each is desirable."""

    replies: list[tuple[Demonstration, bool]]

    @classmethod
    def from_row(cls, row: Row, chat: ChatFormat) -> Self:
        if has(row, "chosen", "rejected"):
            pair = Pair.from_row(row, chat)
            return cls([(pair.chosen, True), (pair.rejected, False)])
        if not has(row, "label") or (exchange := Exchange.from_row(row, chat)) is None:
            raise no_layout(row, "'prompt', 'completion' and 'label', or 'chosen' and 'rejected'")
        if row["label"] not in (True, False):
            raise RowError(f"'label' must be true or false, or 1 or 0, not {row['label']!r:.40}")
        if has(row, "messages"):  # The label is about the last reply.
            exchange = replace(exchange, reply_start=len(exchange.content) - 1)
        return cls([(Demonstration.of(exchange, chat), bool(row["label"]))])

    @property
    def length(self) -> int:
        return max(reply.length for reply, _ in self.replies)

    def truncated(self, max_length: int) -> Self | None:
        starts = [(start, label) for reply, label in self.replies if (start := reply.truncated(max_length))]
        return type(self)(starts) if len(starts) == len(self.replies) else None


@dataclass(frozen=True, eq=False)
class Rating:
    """Two sequences and the margin that the first should win by, or one and the score that it should get."""

    sequences: list[TokenSequence]
    target: float

    @classmethod
    def from_row(cls, row: Row, chat: ChatFormat, pad_id: int | None) -> Self:
        if has(row, "chosen", "rejected"):
            sides = [scored_sequence(side, chat, pad_id) for side in Exchange.pair_from_row(row, chat)]
            return cls(sides, number_in(row, "margin") if has(row, "margin") else 0.0)
        if not has(row, "score") or (exchange := Exchange.from_row(row, chat)) is None:
            raise no_layout(
                row,
                "'chosen' and 'rejected', or 'score' with 'messages', 'prompt' and 'completion', or 'text'",
            )
        return cls([scored_sequence(exchange, chat, pad_id)], number_in(row, "score"))

    @property
    def is_tie(self) -> bool:
        return _are_same(self.sequences[:1], self.sequences[1:])

    @property
    def length(self) -> int:
        return max(len(sequence.inputs) for sequence in self.sequences)

    def truncated(self, max_length: int) -> Self:
        raise UsageError(CANNOT_TRUNCATE_SCORED)


def scored_sequence(exchange: Exchange, chat: ChatFormat, pad_id: int | None) -> TokenSequence:
    """Ends where a Transformers classifier reads its score: at the last token that is not `pad_id`.

    A stand-in target follows, because a pack yields the state before each target.
    """
    ids = exchange.whole(chat)
    readable = np.flatnonzero(ids != pad_id)
    if not len(readable):
        raise RowError("it has no text to score")
    return TokenSequence.of_completion(ids[: readable[-1] + 1], [0])
