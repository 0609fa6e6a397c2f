"""Prompts with their replies, read from rows but not yet tokenised."""

from dataclasses import dataclass
from typing import Self

from litpost.data.chat import ChatFormat, Tools
from litpost.data.rows import Content, Row, as_turns, content_in, has, messages_in, string_in, tools_in
from litpost.data.sequences import Ids, TokenSequence
from litpost.errors import RowError


@dataclass(frozen=True)
class Exchange:
    """Text or messages, and the character or message at which the reply starts."""

    content: Content
    reply_start: int = 0
    tools: Tools = None

    @classmethod
    def of(cls, prompt: Content, reply: Content, chat: ChatFormat, tools: Tools = None) -> Self:
        if isinstance(prompt, str) and isinstance(reply, str) and not chat.wraps_strings:
            return cls(prompt + reply, len(prompt))
        history, turns = as_turns(prompt, "user"), as_turns(reply, "assistant")
        if history[-1]["role"] == turns[0]["role"] == "assistant":
            raise RowError("its prompt ends in an assistant turn. Move that text to the start of the reply")
        return cls(history + turns, len(history), tools)

    @classmethod
    def from_row(cls, row: Row, chat: ChatFormat) -> Self | None:
        """From `prompt` and `completion`, `messages` or `text`. None if the row has none of those."""
        if has(row, "prompt", "completion"):
            if has(row, "messages"):
                raise RowError(
                    "it has 'messages' as well as 'prompt' and 'completion'. "
                    "Rename the one to ignore with `columns`, as in {unused: messages}"
                )
            return cls.of(content_in(row, "prompt"), content_in(row, "completion"), chat, tools_in(row))
        if has(row, "messages"):
            return cls(messages_in(row, "messages"), 0, tools_in(row))
        if has(row, "text") and not has(row, "prompt") and not has(row, "completion"):
            return cls(string_in(row, "text"))
        return None

    @classmethod
    def pair_from_row(cls, row: Row, chat: ChatFormat) -> tuple[Self, Self]:
        """From `chosen` and `rejected`. Where they hold the prompt, the reply is taken to start at 0."""
        sides = content_in(row, "chosen"), content_in(row, "rejected")
        if isinstance(sides[0], str) != isinstance(sides[1], str):
            raise RowError("'chosen' and 'rejected' must both be strings or both be lists of messages")
        prompt, tools = content_in(row, "prompt") if has(row, "prompt") else "", tools_in(row)
        chosen, rejected = (
            cls(side, 0, tools) if _holds(side, prompt) else cls.of(prompt, side, chat, tools)
            for side in sides
        )
        return chosen, rejected

    def trained(self, chat: ChatFormat) -> list[TokenSequence]:
        """Sequences that train the reply."""
        if isinstance(self.content, str):
            return [chat.text(self.content, self.reply_start)] if self.content else []
        return chat.conversation(self.content, self.tools, self.reply_start)

    def whole(self, chat: ChatFormat) -> Ids:
        """All of it, as a reward model reads it."""
        if isinstance(self.content, str):
            return chat.text(self.content).ids
        return chat.transcript(self.content, self.tools)


def _holds(side: Content, prompt: Content) -> bool:
    """Many data sets give the prompt twice: in its own column, and at the start of both replies."""
    if not prompt:
        return True
    if isinstance(side, str):
        return False
    if not isinstance(prompt, str):
        return side[: len(prompt)] == prompt
    if side[0]["role"] == "assistant":
        return False
    if not any(turn["role"] == "user" and turn["content"].strip() == prompt.strip() for turn in side):
        raise RowError(
            "'chosen' and 'rejected' hold whole conversations, but 'prompt' is not one of their user turns. "
            "To ignore it, rename it with `columns`, as in {unused: prompt}"
        )
    return True
