"""Row layouts, and the examples that they become."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, Self

from litpost.data.chat import ChatFormat, Message, Tools
from litpost.data.sequences import Ids, TokenSequence
from litpost.errors import RowError, UsageError

Row = Mapping[str, Any]

CANNOT_TRUNCATE_PROMPTS = "A prompt cannot be truncated without changing its question. Use long_rows: skip."
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")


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
        if _has(row, "prompt", "completion"):
            if _has(row, "messages"):
                raise RowError(
                    "it has 'messages' as well as 'prompt' and 'completion'. "
                    "Rename the one to ignore with `columns`, as in {unused: messages}"
                )
            sequences = _completion_sequences(row, chat)
        elif _has(row, "messages"):
            sequences = chat.conversation(_messages(row, "messages"), _tools(row))
        elif _has(row, "text") and not _has(row, "prompt") and not _has(row, "completion"):
            sequences = [chat.text(row["text"])] if _string(row, "text") else []
        else:
            raise _no_layout(row, "'messages', 'prompt' and 'completion', or 'text' without those")
        if not any(sequence.target_count for sequence in sequences):
            raise RowError("it has no assistant turn or text to train on")
        return cls(sequences)

    @property
    def length(self) -> int:
        return max(len(sequence.ids) for sequence in self.sequences)

    def truncated(self, max_length: int) -> Self | None:
        starts = [TokenSequence(each.ids[:max_length], each.trained[:max_length]) for each in self.sequences]
        sequences = [sequence for sequence in starts if sequence.target_count]
        return type(self)(sequences) if sequences else None


@dataclass(frozen=True, eq=False)
class Prompt:
    """Something to sample replies to, and the row's other columns for the graders."""

    ids: Ids
    content: str | list[Message]
    columns: Row

    @classmethod
    def from_row(cls, row: Row, chat: ChatFormat) -> Self:
        content: str | list[Message]
        if _has(row, "prompt"):
            content = _string_or_messages(row, "prompt")
        elif _has(row, "messages"):
            content = _messages(row, "messages")
            if content[-1]["role"] == "assistant":
                raise RowError(
                    "its messages end with the assistant's reply. Remove that reply, or call the column "
                    "'prompt' to have the model continue it"
                )
        else:
            raise _no_layout(row, "'prompt' or 'messages'")
        ids = chat.prompt(content, _tools(row))
        if not len(ids) or (isinstance(content, str) and not content.strip()):
            raise RowError("its prompt is empty")
        return cls(ids, content, {name: value for name, value in row.items() if name != "prompt"})

    @property
    def length(self) -> int:
        return len(self.ids)

    def truncated(self, max_length: int) -> Self:
        raise UsageError(CANNOT_TRUNCATE_PROMPTS)


def _completion_sequences(row: Row, chat: ChatFormat) -> list[TokenSequence]:
    prompt, completion = _string_or_messages(row, "prompt"), _string_or_messages(row, "completion")
    if isinstance(prompt, str) and isinstance(completion, str) and not chat.wraps_strings:
        return [chat.text(prompt + completion, trained_from=len(prompt))]
    history = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    reply = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
    if history[-1]["role"] == reply[0]["role"] == "assistant":
        raise RowError("its prompt ends in an assistant turn. Move that text to the start of the completion")
    return chat.conversation(history + reply, _tools(row), trained_from=len(history))


def _has(row: Row, *names: str) -> bool:
    # Arrow tables give None for a column that a row lacks.
    return all(row.get(name) is not None for name in names)


def _no_layout(row: Row, expected: str) -> RowError:
    found = ", ".join(repr(name) + ("" if _has(row, name) else " (null)") for name in row) or "no columns"
    return RowError(
        f"it needs {expected}, but has {found}. Give other names with `columns`, as in {{prompt: question}}"
    )


def _string(row: Row, name: str) -> str:
    if not isinstance(row[name], str):
        raise RowError(f"{name!r} must be a string, not {type(row[name]).__name__}")
    return row[name]


def _string_or_messages(row: Row, name: str) -> str | list[Message]:
    return _messages(row, name) if isinstance(row[name], list | tuple) else _string(row, name)


def _tools(row: Row) -> Tools:
    if row.get("chat_template_kwargs"):
        raise RowError("it has its own 'chat_template_kwargs'. Only ChatData's, for all rows, are supported")
    if _has(row, "tools") and not isinstance(row["tools"], list):
        raise RowError(f"'tools' must be a list of JSON schemas, not {type(row['tools']).__name__}")
    return row.get("tools")


def _messages(row: Row, name: str) -> list[Message]:
    if not isinstance(row[name], list | tuple) or not row[name]:
        raise RowError(f"{name!r} must be a list of at least one message")
    return [_message(message, f"message {number} of {name!r}") for number, message in enumerate(row[name], 1)]


def _message(given: Any, where: str) -> Message:
    if not isinstance(given, Mapping):
        raise RowError(f"{where} must be an object with 'role' and 'content', not {type(given).__name__}")
    message = {key: value for key, value in given.items() if value is not None}
    # Templates print or drop an unknown role without complaint, and its text would never be trained.
    if message.get("role") not in _ROLES:
        raise RowError(f"{where} has the role {message.get('role')!r}; expected one of {', '.join(_ROLES)}")
    if message.get("tool_calls"):
        message.setdefault("content", "")
    if not isinstance(message.get("content"), str):
        raise RowError(f"{where} needs a string as its 'content'")
    if message.get("weight", 1) != 1:
        raise RowError(f"{where} has a 'weight', which is not supported")
    return message
