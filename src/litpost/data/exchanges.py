"""Prompts with their replies, read from rows but not yet tokenised."""

from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Self

from litpost.data.chat import ChatFormat, Message, Tools
from litpost.data.rows import (
    Content,
    Row,
    as_turns,
    content_in,
    has,
    messages_in,
    no_layout,
    string_in,
    tools_in,
)
from litpost.data.sequences import Ids, TokenSequence
from litpost.errors import RowError

_IGNORE_PROMPT = "To ignore that column, rename it with `columns`, as in {unused: prompt}"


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
        history, turns = chat.prompt_turns(prompt), as_turns(reply, "assistant")
        if _repeats(turns, history):
            return cls(turns, _end_of(history, turns), tools)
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
            messages = messages_in(row, "messages")
            if row.get("prompt") and messages[0]["role"] == "assistant":
                raise RowError("its 'messages' lack its 'prompt'. Set `columns` to {completion: messages}")
            return cls(messages, 0, tools_in(row))
        if has(row, "text") and not has(row, "prompt") and not has(row, "completion"):
            return cls(string_in(row, "text"))
        return None

    @classmethod
    def pair_from_row(cls, row: Row, chat: ChatFormat) -> tuple[Self, Self]:
        """From `chosen` and `rejected`. Where they hold the prompt, the reply is taken to start at 0."""
        sides = content_in(row, "chosen"), content_in(row, "rejected")
        if isinstance(sides[0], str) != isinstance(sides[1], str):
            raise RowError("'chosen' and 'rejected' must both be strings or both be lists of messages")
        prompt, tools = content_in(row, "prompt") if has(row, "prompt") else None, tools_in(row)
        if prompt is None and not _share_a_prompt(*sides):
            raise no_layout(row, "a 'prompt', since 'chosen' and 'rejected' do not start with the same one")
        if _both_quote(prompt, sides):
            raise RowError(f"'chosen' and 'rejected' both start with its 'prompt'. {_IGNORE_PROMPT}")
        chosen, rejected = (
            cls.of(prompt, side, chat, tools) if prompt else cls(side, 0, tools) for side in sides
        )
        if chosen.content is sides[0]:
            return replace(chosen, reply_start=0), replace(rejected, reply_start=0)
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


def _repeats(turns: list[Message], history: list[Message]) -> bool:
    """Many data sets give the prompt twice: in its own column, and at the start of the reply."""
    if turns[0]["role"] == "user" and history[-1]["role"] not in ("user", "tool", "ipython"):
        # Unless it repeats the prompt, this is simply the user's next turn.
        return len(turns) > len(history) and turns[: len(history)] == history
    return turns[0]["role"] in ("system", "developer", "user")


def _end_of(history: list[Message], turns: list[Message]) -> int:
    texts, end = [(turn["role"], turn["content"].strip()) for turn in turns], 0
    for message in history:
        if (text := (message["role"], message["content"].strip())) not in texts[end:]:
            raise RowError(
                f"its reply holds a whole conversation, but not all of its 'prompt'. {_IGNORE_PROMPT}"
            )
        end = texts.index(text, end) + 1
    return end


def _share_a_prompt(chosen: Content, rejected: Content) -> bool:
    if isinstance(chosen, str) or isinstance(rejected, str):
        return bool(commonprefix([str(chosen), str(rejected)]).strip())
    return "assistant" not in (chosen[0]["role"], rejected[0]["role"])


def _both_quote(prompt: Content | None, sides: tuple[Content, Content]) -> bool:
    """Two real replies may both start with "Hi", but not with a whole question."""
    is_long = isinstance(prompt, str) and len(prompt) >= 30
    return is_long and all(isinstance(side, str) and side.startswith(str(prompt)) for side in sides)
