"""A row's columns, checked."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from litpost.data.chat import Message, Tools
from litpost.errors import RowError

Row = Mapping[str, Any]
Content = str | list[Message]

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")


def has(row: Row, *names: str) -> bool:
    # Arrow tables give None for a column that a row lacks.
    return all(row.get(name) is not None for name in names)


def has_prompt(row: Row) -> bool:
    return has(row, "prompt") or has(row, "messages")


def no_layout(row: Row, expected: str) -> RowError:
    found = ", ".join(repr(name) + ("" if has(row, name) else " (null)") for name in row) or "no columns"
    return RowError(
        f"it needs {expected}, but has {found}. Give other names with `columns`, as in {{prompt: question}}"
    )


def string_in(row: Row, name: str) -> str:
    if not isinstance(row[name], str):
        raise RowError(f"{name!r} must be a string, not {type(row[name]).__name__}")
    return row[name]


def number_in(row: Row, name: str) -> float:
    if not isinstance(row[name], Real) or not abs(row[name]) < math.inf:
        raise RowError(f"{name!r} must be a finite number, not {row[name]!r:.40}")
    return float(row[name])


def content_in(row: Row, name: str) -> Content:
    if not isinstance(row[name], str | list | tuple):
        raise RowError(f"{name!r} must be a string or a list of messages, not {type(row[name]).__name__}")
    return row[name] if isinstance(row[name], str) else messages_in(row, name)


def prompt_in(row: Row) -> Content:
    """What the model is to reply to."""
    if has(row, "prompt"):
        return content_in(row, "prompt")
    if not has(row, "messages"):
        raise no_layout(row, "'prompt' or 'messages'")
    messages = messages_in(row, "messages")
    if messages[-1]["role"] == "assistant":
        raise RowError(
            "its messages end with the assistant's reply. Remove that reply, or call the column "
            "'prompt' to have the model continue it"
        )
    return messages


def without_reasoning(text: str) -> str:
    """What follows a thinking block, which the template may have opened. An unclosed one leaves nothing."""
    return text.rpartition("</think>")[2].partition("<think>")[0].strip()


def as_turns(content: Content, role: str) -> list[Message]:
    return [{"role": role, "content": content}] if isinstance(content, str) else content


def tools_in(row: Row) -> Tools:
    tools = row.get("tools")
    if tools is not None and not isinstance(tools, list):
        raise RowError(f"'tools' must be a list of JSON schemas, not {type(tools).__name__}")
    return tools


def messages_in(row: Row, name: str) -> list[Message]:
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
    if message.get("weight", 1) not in (0, 1):
        raise RowError(f"{where} has a 'weight' that is neither 0 nor 1")
    return message
