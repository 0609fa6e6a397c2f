"""Typed answers from a language model."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import BaseModel, ValidationError

from litpost.data.rows import without_reasoning
from litpost.graders.judges.models import JudgeModel, Question


@dataclass(frozen=True)
class Ask:
    prompt: str
    output: type[BaseModel]
    choices: tuple[int, ...] = ()


@dataclass(frozen=True)
class Answer:
    """Either a `value` of the type asked for, or an `error`."""

    value: Any = None
    error: str | None = None
    odds: Mapping[int, float] = field(default_factory=dict)


async def answers(model: JudgeModel, asks: Sequence[Ask]) -> list[Answer]:
    """A reply that does not fit its type is sent back once, with what is wrong. Equal asks are asked once."""
    questions = {
        ask: Question([{"role": "user", "content": ask.prompt}], ask.output.model_json_schema(), ask.choices)
        for ask in dict.fromkeys(asks)
    }
    found: dict[Ask, Answer] = {}
    for _ in range(2):
        replies = await model.answer(list(questions.values())) if questions else []
        for (ask, question), reply in zip(list(questions.items()), replies, strict=True):
            del questions[ask]
            try:
                found[ask] = (
                    Answer(error=reply.error)
                    if reply.error
                    else Answer(parsed(reply.text, ask.output), odds=reply.odds)
                )
            except ValueError as error:
                hint = "Its max_new_tokens may be too few. " * (not reply.text.rstrip().endswith("}"))
                found[ask] = Answer(
                    error=f"its reply could not be read ({error}). {hint}It was {reply.text!r:.300}"
                )
                repair = f"That cannot be read: {error}. {form_of(ask.output)}"
                turns = [{"role": "assistant", "content": reply.text}, {"role": "user", "content": repair}]
                questions[ask] = replace(question, messages=question.messages + turns)
    return [found[ask] for ask in asks]


def parsed(text: str, output: type[BaseModel]) -> BaseModel:
    """Fences, tags, text around the object and unclosed brackets are forgiven, unless they leave a doubt."""
    import json_repair

    try:
        found = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        text = without_reasoning(text)
        # The judge may be quoting a verdict that the reply holds.
        if any(len(re.findall(rf'(?<!\\)"{name}"\s*:', text)) > 1 for name in output.model_fields):
            raise ValueError("it holds more than one answer") from None
        if text[-1:].isdigit():
            raise ValueError("it ends within a number") from None
        try:
            found = json_repair.loads(text)
        except RecursionError:
            found = None
    objects = [each for each in (found if isinstance(found, list) else [found]) if isinstance(each, dict)]
    if not objects:
        raise ValueError("it holds no JSON object")
    try:
        return output.model_validate(max(objects, key=lambda each: len(each.keys() & output.model_fields)))
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise ValueError("; ".join(problems)) from None


def form_of(output: type[BaseModel]) -> str:
    return f"Reply with one JSON object and nothing else, in this form:\n{outline(output)}"


def outline(output: type[BaseModel]) -> str:
    """The fields, their types and their descriptions. A small model copies a whole JSON Schema back."""
    schema = output.model_json_schema()

    def of(part: Mapping[str, Any], depth: int) -> str:
        note = f": {part['description']}" if "description" in part and "properties" not in part else ""
        if "$ref" in part:
            return of(schema["$defs"][part["$ref"].rpartition("/")[2]], depth + 1) if depth < 4 else "{...}"
        if "properties" in part:
            return (
                "{"
                + ", ".join(f'"{name}": {of(each, depth)}' for name, each in part["properties"].items())
                + "}"
            )
        if "items" in part:
            return f"[{of(part['items'], depth)}, ...]{note and f' <list{note}>'}"
        kinds = [*map(json.dumps, part.get("enum", ())), *(of(each, depth) for each in part.get("anyOf", ()))]
        return f"<{' or '.join(kinds) or part.get('type', 'value')}{note}>"

    return of(schema, 0)
