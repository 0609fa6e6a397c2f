"""Reads tool calls in the model's own format, which it learns from what the chat template writes."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from litpost.data.chat import ChatFormat, Message, Tools
from litpost.data.rows import without_reasoning
from litpost.data.sequences import Ids
from litpost.errors import RowError, UsageError

Call = tuple[Any, Any]  # A name and arguments, if the model wrote them rightly.
Reader = Callable[[str], Iterator[Call]]

_NAME, _ARGUMENTS = "litpost_tool", {"litpost_first": "LitpostOne", "litpost_second": "LitpostTwo"}
_DECODER = json.JSONDecoder(strict=False)


def tool_call(name: str, arguments: dict[str, Any], number: int) -> dict[str, Any]:
    """Mistral's templates insist on an id of nine letters and digits."""
    return {"type": "function", "id": f"call{number:05}", "function": {"name": name, "arguments": arguments}}


class CallFormat:
    """A tokenizer's own `response_template` comes first. Otherwise a format must read back a written call."""

    def __init__(self, chat: ChatFormat, tools: Tools) -> None:
        self.tokenizer = chat.tokenizer
        self.tools = tools
        self._read: Reader | None = None
        if getattr(self.tokenizer, "response_template", None):
            return
        probe = {"role": "assistant", "content": "", "tool_calls": [tool_call(_NAME, _ARGUMENTS, 0)]}
        try:
            written = chat.written([{"role": "user", "content": "Hello"}], probe, tools).rpartition(
                "</think>"
            )[2]
        except RowError as error:
            raise UsageError(
                f"This chat template cannot be used with tools. Given a call, {error}."
            ) from None
        for learn in (_json_objects, _named_json, self._tagged):
            with suppress(ValueError):
                self._opener, self._read = learn(written)
                if list(self._read(written)) == [(_NAME, _ARGUMENTS)]:
                    return
        raise UsageError(
            "litpost cannot read this chat template's tool calls. Give the tokenizer a response_template."
        )

    def message(self, prompt: Ids, ids: list[int], text: str, first_number: int) -> Message:
        """`text` is `ids` without special tokens. A call that cannot be read is only text."""
        if self._read is None:
            try:
                parsed: Any = self.tokenizer.parse_response(ids, prefix=prompt.tolist(), tools=self.tools)  # type: ignore[arg-type]
                calls = [
                    (each["function"]["name"], each["function"]["arguments"])
                    for each in parsed.get("tool_calls") or ()
                ]
            except (ValueError, KeyError, TypeError):
                parsed, calls = {}, []
            said = {"content": ""} | {name: each for name, each in parsed.items() if isinstance(each, str)}
        else:
            raw = str(self.tokenizer.decode(ids)) if self._opener else text
            calls = list(self._read(without_reasoning(raw)))
            thinking = "".join(raw.rpartition("</think>")[:2])
            before = raw.removeprefix(thinking).partition(self._opener)[0] if self._opener else ""
            said = {"content": (thinking + before).rstrip()}
        calls = [(name, given) for name, given in calls if isinstance(name, str) and isinstance(given, dict)]
        if not calls:
            return {"role": "assistant", "content": text}
        numbered = [tool_call(*call, number) for number, call in enumerate(calls, first_number)]
        return said | {"role": "assistant", "tool_calls": numbered}

    def _tagged(self, written: str) -> tuple[str, Reader]:
        """The name, each key and each value between tags."""
        marks = "|".join([_NAME, *_ARGUMENTS, *_ARGUMENTS.values()])
        opener, _, to_value, to_next, _, closer = re.split(marks, written)
        value_end, to_key = re.findall(r"<[^<>]*>?", to_next)
        call_end, *_ = re.findall(r"</[^<>]*>", closer.partition(value_end)[2])
        argument = re.compile(
            rf"{_loose(to_key)}(\w+){_loose(to_value)}(.*?)\n?{_loose(value_end)}", re.DOTALL
        )
        call = re.compile(rf"{_loose(opener.strip())}([\w.-]+)(.*?){_loose(call_end)}", re.DOTALL)

        def read(text: str) -> Iterator[Call]:
            for name, body in call.findall(text):
                yield name, {key: self._typed(name, key, value) for key, value in argument.findall(body)}

        return opener.split()[0] if opener.strip() else "", read

    def _typed(self, name: str, key: str, value: str) -> Any:
        """Between tags, 7 and "7" look alike. Only the schema tells them apart."""
        schemas = {each["function"]["name"]: each["function"] for each in self.tools or ()}
        kind = (
            schemas.get(name, {})
            .get("parameters", {})
            .get("properties", {})
            .get(key, {})
            .get("type", "string")
        )
        with suppress(ValueError, RecursionError):
            return value if kind == "string" else json.loads(value)
        return value


def _json_objects(written: str) -> tuple[str, Reader]:
    """An object with the name and the arguments, or a list of them, after any marker."""
    opener = written[: written.index("{")].rstrip("[ \n").strip()
    start = re.compile(re.escape(opener) + r"\s*" if opener else r"\A\s*")

    def read(text: str) -> Iterator[Call]:
        for _, found in _json_after(start, text):
            for call in found if isinstance(found, list) else [found]:
                if isinstance(call, dict) and "name" in call and call.keys() & {"arguments", "parameters"}:
                    yield call["name"], call.get("arguments", call.get("parameters"))

    return opener, read


def _named_json(written: str) -> tuple[str, Reader]:
    """A marker, the name, another marker, and the arguments as an object."""
    opener, _, rest = written.partition(_NAME)
    start = re.compile(f"{_loose(opener.strip())}([\\w.-]+){_loose(rest[: rest.index('{')])}")
    return opener.strip(), lambda text: ((match[1], found) for match, found in _json_after(start, text))


def _json_after(start: re.Pattern[str], text: str) -> Iterator[tuple[re.Match[str], Any]]:
    end = 0
    while match := start.search(text, end):
        end = max(match.end(), end + 1)
        with suppress(ValueError, RecursionError):
            found, end = _DECODER.raw_decode(text, match.end())
            yield match, found
        if end >= len(text):
            return


def _loose(literal: str) -> str:
    """A pattern in which line breaks are optional."""
    return r"\n?".join(map(re.escape, literal.split("\n")))
