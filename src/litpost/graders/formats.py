"""Graders of a reply's form."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import regex

from litpost.data.rows import Content, without_reasoning
from litpost.errors import UsageError, require, require_choice
from litpost.graders.interface import Grade, Grader, reply_text

_MATCH_SECONDS = 5.0


class Regex(Grader):
    """1 if the pattern is found in the reply, else 0.

    Args:
        pattern: A Python regular expression. `(?i)` ignores case, and `(?s)` lets a dot match a line break.
        whole: The pattern must match all of the reply, apart from outer whitespace.
    """

    def __init__(self, pattern: str, whole: bool = False) -> None:
        self.pattern, self.whole = pattern, whole
        try:
            self._compiled = regex.compile(pattern)
        except regex.error as error:
            raise UsageError(f"The pattern {pattern!r} is not a regular expression: {error}.") from None

    def __call__(self, completions: Sequence[Content], **columns: Any) -> list[Grade]:
        return [self._grade(reply_text(each)) for each in completions]

    def _grade(self, reply: str) -> Grade:
        match = self._compiled.fullmatch if self.whole else self._compiled.search
        try:
            found = match(reply.strip() if self.whole else reply, timeout=_MATCH_SECONDS)
        except TimeoutError:
            return Grade(None, error=f"the pattern took more than {_MATCH_SECONDS:g} s")
        return Grade(bool(found), f"Found {found[0]!r:.100}." if found else "The pattern does not match.")


class JSONSchema(Grader):
    """1 if the reply, after any thinking block, is JSON that fits the schema, else 0.

    Args:
        schema: A JSON Schema. By default any JSON will do.
        allow_fence: Accept a Markdown code fence around it.
    """

    def __init__(self, schema: Mapping[str, Any] | None = None, allow_fence: bool = False) -> None:
        from jsonschema import SchemaError, validators

        self.schema, self.allow_fence = dict(schema or {}), allow_fence
        try:
            validators.validator_for(self.schema).check_schema(self.schema)
        except SchemaError as error:
            raise UsageError(f"The schema is not valid: {error.message}.") from None

    def __call__(self, completions: Sequence[Content], **columns: Any) -> list[Grade]:
        from jsonschema import exceptions, validators
        from referencing import Registry

        # With a registry of its own, it fetches no schema that a `$ref` names.
        validator = validators.validator_for(self.schema)(self.schema, registry=Registry())
        grades = []
        for text in (without_reasoning(reply_text(each)) for each in completions):
            if self.allow_fence and text.startswith("```") and text.endswith("```"):
                text = text[3:-3].removeprefix("json")
            try:
                error = exceptions.best_match(validator.iter_errors(json.loads(text, parse_constant=_refuse)))
                problem = error and f"At {error.json_path}: {error.message:.200}"
            except (ValueError, RecursionError) as failure:
                problem = f"It is not JSON: {failure}"
            grades.append(Grade(not problem, problem or "It fits the schema."))
        return grades


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is no JSON value")


class Length(Grader):
    """1 if the reply's length is within the limits. Outside them it falls to 0, over `margin`.

    Args:
        least: The shortest that is fine.
        most: The longest that is fine.
        unit: Tokens are those sampled in all turns. Words and characters are the last turn's.
        margin: How far outside the limits the score reaches 0.
    """

    def __init__(
        self,
        least: int = 0,
        most: int | None = None,
        unit: Literal["tokens", "words", "characters"] = "tokens",
        margin: int = 0,
    ) -> None:
        require_choice("unit", unit, ("tokens", "words", "characters"))
        require(least or most is not None, "Length needs least or most.")
        require(
            0 <= least <= (least if most is None else most) and margin >= 0,
            "Length needs 0 <= least <= most, and margin >= 0.",
        )
        self.least, self.most, self.unit, self.margin = least, most, unit, margin

    def __call__(self, completions: Sequence[Content], **columns: Any) -> list[Grade]:
        texts = [reply_text(each) for each in completions]
        counted: Any = columns["completion_ids"] if self.unit == "tokens" else texts
        return [self._grade(len(each.split() if self.unit == "words" else each)) for each in counted]

    def _grade(self, length: int) -> Grade:
        outside = max(self.least - length, 0 if self.most is None else length - self.most, 0)
        return Grade(max(1 - outside / max(self.margin, 1), 0), f"It has {length} {self.unit}.")
