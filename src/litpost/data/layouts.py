"""Other tools' layouts as ours: `messages`, `prompt` and `completion`, `chosen` and `rejected`."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import groupby
from typing import Any

from litpost.data.chat import Message
from litpost.data.readers import column_name
from litpost.data.rows import Row, as_turns, has, has_prompt, string_in
from litpost.errors import RowError

_PAIR = ("chosen", "rejected")
_CONVERSATIONS = ("messages", "prompt", "completion", *_PAIR)
# A column that the user has named must not lose to one that merely has the name of another layout.
_RIVALS = {
    "text": ("messages", "conversations", "instruction", "prompt", "completion", *_PAIR),
    "messages": ("prompt",),
    "conversations": ("messages", "prompt"),
    "prompt": ("messages", "conversations"),
    "instruction": ("messages", "conversations", "prompt"),
    "output": ("completion",),
    **dict.fromkeys(("completion", "label", "score"), _PAIR),
}
# Columns that hold JSON where a file can hold only text.
_WRITTEN_OUT = (
    *(
        "messages",
        "conversations",
        "history",
        "tools",
        "functions",
        "label",
        "score",
        "margin",
        "completions",
    ),
    *(
        "input_ids",
        "labels",
        "attention_mask",
        "completion_mask",
        "assistant_masks",
        "loss_mask",
        "seq_lengths",
    ),
)
_OURS = {*_CONVERSATIONS, *_WRITTEN_OUT, "text", "system", "instruction", "input", "output"}
_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function": "tool"}
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")


def standardised(row: Row, columns: Mapping[str, str], has_template: bool) -> Row:
    """Without a chat template, Alpaca's and Anthropic's rows stay text."""
    found = dict(renamed(row, columns))
    for name in [each for each in found if each not in _OURS]:
        if (ours := column_name(str(name))) in _OURS and ours not in found:
            found[ours] = found[name]
    for name in _WRITTEN_OUT:
        if isinstance(text := found.get(name), str) and (
            name != "label" or has(found, "completion") or has(found, "messages")
        ):
            with suppress(ValueError, RecursionError):
                found[name] = json.loads(text.lower() if name == "label" else text)
    _name_the_columns(found, has_template)
    for name in _CONVERSATIONS:
        if isinstance(given := found.get(name), Mapping | list | tuple):
            found[name] = _messages([given] if isinstance(given, Mapping) else given)
    if isinstance(tools := found.get("tools") or found.get("functions"), list):
        found["tools"] = [
            {"type": "function", "function": each} if _is_bare(each) else each for each in tools
        ]
    elif "tools" in found or tools:
        found["tools"] = tools or None
    system = found.get("system")
    system = "".join(map(_text_of, system)) if isinstance(system, list) else system
    if isinstance(system, str) and system.strip():
        _add_system_prompt(found, system, has_template)
    return found


def renamed(row: Row, columns: Mapping[str, str]) -> Row:
    """`row` under our names for its columns."""
    if not columns:
        return row
    ours = {name: column_in(row, theirs, f"`columns` for {name!r}") for name, theirs in columns.items()}
    rivals = (rival for name, value in ours.items() if value is not None for rival in _RIVALS.get(name, ()))
    dropped = {*rivals, *map(column_name, columns.values())}
    return {name: value for name, value in row.items() if column_name(str(name)) not in dropped} | ours


def column_in(row: Row, name: str, option: str) -> Any:
    """`a.b` is the key `b` within the column `a`. Letter case and spaces need not match."""
    if name in row:
        return row[name]
    for each in row:
        if column_name(str(each)) == column_name(name):
            return row[each]
    outer, _, inner = name.partition(".")
    if inner and isinstance(row.get(outer), Mapping):
        return column_in(row[outer], inner, option)
    raise RowError(
        f"it has no column {name!r} (given in {option}); its columns are {', '.join(map(repr, row))}"
    )


def _name_the_columns(row: dict[str, Any], has_template: bool) -> None:
    has_ours = has_prompt(row)
    if has(row, "conversations") and not has_ours:  # ShareGPT's.
        row["prompt" if has(row, *_PAIR) else "messages"] = row.pop("conversations")
    elif has(row, "instruction") and not has_ours and (has(row, "output") or not has(row, "text")):
        _from_alpaca(row, has_template)
    elif has(row, "preferred_output", "non_preferred_output") and isinstance(
        row.get("input"), Mapping
    ):  # OpenAI's.
        given = row.pop("input")
        row |= {"prompt": given.get("messages"), "tools": given.get("tools")}
        row |= {"chosen": row.pop("preferred_output"), "rejected": row.pop("non_preferred_output")}
    elif has(row, "prompt", "completions", "labels") and not has(row, "completion"):  # TRL's steps.
        if not all(isinstance(row[name], list) for name in ("completions", "labels")):
            raise RowError("'completions' and 'labels' must be lists")
        row |= {"completion": "\n".join(map(str, row.pop("completions"))), "label": all(row.pop("labels"))}
    elif has_template and not has_ours and all(_is_transcript(row.get(name)) for name in _PAIR):
        row |= {name: _transcript(row[name]) for name in _PAIR}
    elif has_template and _is_transcript(row.get("prompt")) and row["prompt"].rstrip().endswith("Assistant:"):
        row["prompt"] = _transcript(row["prompt"])[:-1]
        row |= {
            name: row[name].removeprefix(" ")
            for name in (*_PAIR, "completion")
            if isinstance(row.get(name), str)
        }


def _from_alpaca(row: dict[str, Any], has_template: bool) -> None:
    query = "\n\n".join(
        string_in(row, name) for name in ("instruction", "input") if row.get(name) not in (None, "")
    )
    history = row.get("history") or []
    if not isinstance(history, list) or not all(
        isinstance(each, list | tuple) and len(each) == 2 for each in history
    ):
        raise RowError("'history' must be a list of pairs of a query and its answer")
    turns = [
        {"role": role, "content": text}
        for each in history
        for role, text in zip(("user", "assistant"), each, strict=True)
    ]
    row["prompt"] = [*turns, *as_turns(query, "user")] if turns else query if has_template else f"{query}\n\n"
    if has(row, "output") and not has(row, "completion"):
        row["completion"] = row["output"]


def _is_transcript(text: Any) -> bool:
    return isinstance(text, str) and text.lstrip().startswith("Human:") and "\n\nAssistant:" in text


def _transcript(text: str) -> list[Message]:
    """Anthropic's. In some, a speaker has two turns running."""
    _, *parts = _SPEAKER.split(text)
    turns = groupby(zip(parts[::2], parts[1::2], strict=True), key=lambda each: each[0])
    return [
        {
            "role": "user" if speaker == "Human" else "assistant",
            "content": "\n\n".join(said for _, said in run),
        }
        for speaker, run in turns
    ]


def _add_system_prompt(row: dict[str, Any], system: str, has_template: bool) -> None:
    """To each column that holds a conversation's start."""
    if isinstance(prompt := row.get("prompt"), str) and prompt:
        if not has_template:
            row["prompt"] = f"{system}\n\n{prompt}"
            return
        row["prompt"] = as_turns(prompt, "user")
    for name in _CONVERSATIONS:
        turns = row.get(name)
        if (
            isinstance(turns, list)
            and turns
            and isinstance(turns[0], Mapping)
            and turns[0].get("role") == "user"
        ):
            row[name] = [{"role": "system", "content": system}, *turns]


def _messages(given: Any) -> list[Any]:
    """Calls that lack an id get one, and their results take those in order. Mistral's templates need both."""
    messages, unanswered, count = (
        [_message(each) if isinstance(each, Mapping) else each for each in given],
        list[Any](),
        0,
    )
    for message in (each for each in messages if isinstance(each, Mapping)):
        for call in message.get("tool_calls") or ():
            if call.get("id") is None:
                unanswered.append(call.setdefault("id", f"call{count:05}"))
            count += 1
        if message.get("role") == "tool" and unanswered and "tool_call_id" not in message:
            message["tool_call_id"] = unanswered.pop(0)  # type: ignore[index]
    return messages


def _message(given: Mapping[str, Any]) -> Message:
    message = {name: value for name, value in given.items() if value is not None}
    if "from" in message and "role" not in message:
        message |= {"role": message.pop("from"), "content": message.pop("value", None)}
    if isinstance(role := message.get("role"), str):
        message["role"] = _ROLES.get(role, role)
    if role == "function_call":
        message |= {
            "role": "assistant",
            "content": "",
            "function_call": _from_json(message.get("content"), "function_call"),
        }
    if calls := message.pop("function_call", None) or message.get("tool_calls"):
        message["tool_calls"] = [
            _call(each) for each in (calls if isinstance(calls, list | tuple) else [calls])
        ]
    if isinstance(parts := message.get("content"), list | tuple):
        message["content"] = "".join(map(_text_of, parts))
    return message


def _call(given: Any) -> dict[str, Any]:
    """Templates write the arguments as JSON, so OpenAI's text of them would be quoted twice."""
    call = {"function": given} if _is_bare(given) else given
    function: Any = call.get("function") if isinstance(call, Mapping) else None
    if not _is_bare(function):
        raise RowError("a tool call must have a 'name' and 'arguments', by themselves or under 'function'")
    names = ("arguments", "parameters", "args", "input")  # OpenAI's, Llama's, LangChain's and Anthropic's.
    arguments = _from_json(next(filter(None, map(function.get, names)), {}), "arguments")
    function = {name: each for name, each in function.items() if name not in names}
    return {"type": "function", **call, "function": function | {"arguments": arguments}}


def _is_bare(given: Any) -> bool:
    return isinstance(given, Mapping) and "name" in given and "function" not in given


def _from_json(given: Any, name: str) -> Any:
    try:
        return json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        raise RowError(f"a tool call's {name!r} is not JSON: {given!r:.60}") from None


def _text_of(part: Any) -> str:
    if not isinstance(part, Mapping) or part.get("type") not in ("text", "input_text", "output_text"):
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        raise RowError(f"a message has a part of type {kind!r}, and only text is supported")
    return string_in({"text": part.get("text")}, "text")
