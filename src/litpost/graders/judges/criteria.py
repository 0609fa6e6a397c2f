"""Judges of a criterion that the user writes."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from jinja2 import StrictUndefined, TemplateError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic import BaseModel, BeforeValidator, Field, create_model

from litpost.data import Row
from litpost.data.rows import Content
from litpost.errors import RowError, UsageError, require
from litpost.graders.cases import Case, cases_of
from litpost.graders.interface import Grade
from litpost.graders.judges.base import Judge, JudgeSource, material
from litpost.graders.judges.structured import Answer, Ask, answers, form_of, outline

Reasoning = Annotated[str, Field(description="your reasons, briefly")]


class Verdict(BaseModel):
    reasoning: Reasoning
    verdict: Annotated[
        Literal["PASS", "FAIL", "NA"],
        BeforeValidator(lambda text: str(text).strip().upper().replace("/", "")),
    ]


class Scored(BaseModel):
    reasoning: Reasoning
    score: float = Field(allow_inf_nan=False)


class _Steps(BaseModel):
    steps: list[str] = Field(min_length=1, description="three to five short checks")


class BinaryJudge(Judge):
    """1 if the reply meets the criterion, 0 if not, and unscored if the criterion does not apply.

    Args:
        model: A `LocalModel` or an `Endpoint`. A Hub name or a folder stands for a `LocalModel`.
        criterion: What a good reply does.
        examples: Each has a `request`, a `reply`, the `reasoning` and a `verdict` of PASS, FAIL or NA.
    """

    def __init__(
        self, model: JudgeSource, criterion: str, examples: Sequence[Mapping[str, str]] = ()
    ) -> None:
        self._examples = _worked(examples, Verdict)
        super().__init__(model)
        self.criterion, self.examples = criterion, examples

    def ask(self, case: Case) -> Ask | Grade:
        if not case.reply:  # The judge would find that the criterion has no bearing, which would pay.
            return Grade(0.0, "The reply is empty.")
        task = (
            f"Decide whether the assistant's reply meets this criterion:\n{self.criterion}\n"
            "The verdict is PASS if it does, FAIL if it does not, and NA if the criterion has no bearing."
        )
        return Ask(_prompt(task, self._examples, case, Verdict), Verdict)

    def grade(self, answer: Answer) -> Grade:
        return Grade({"PASS": 1.0, "FAIL": 0.0, "NA": None}[answer.value.verdict], answer.value.reasoning)


class RangeJudge(Judge):
    """Rates the reply with an integer. Where the model gives odds, the score is the expected rating.

    Args:
        model: A `LocalModel` or an `Endpoint`. A Hub name or a folder stands for a `LocalModel`.
        criterion: What to rate.
        low: The worst rating.
        high: The best.
        steps: What to check. By default the judge writes these, once.
        levels: What some ratings mean, as in `{"1-2": "wrong", "5": "flawless"}`.
        examples: Each has a `request`, a `reply`, the `reasoning` and a `score`. They need `steps`.
        rescale: Map the ratings to 0 to 1.
    """

    def __init__(
        self,
        model: JudgeSource,
        criterion: str,
        low: int = 1,
        high: int = 5,
        steps: Sequence[str] | None = None,
        levels: Mapping[Any, str] | None = None,
        examples: Sequence[Mapping[str, Any]] = (),
        rescale: bool = True,
    ) -> None:
        require(low < high <= low + 100, f"high must be above low, by at most 100; got {low} and {high}.")
        require(steps is not None or not examples, "examples need the steps that they follow.")
        score = (int, Field(ge=low, le=high, description=f"from {low} to {high}"))
        self._output = create_model("Rating", reasoning=(Reasoning, ...), score=score)
        self._examples = _worked(examples, self._output)
        super().__init__(model)
        self.criterion, self.low, self.high, self.rescale = criterion, low, high, rescale
        self.steps, self.levels, self.examples = steps, levels, examples
        self._steps = steps

    async def __call__(self, completions: Sequence[Content], **columns: Any) -> list[Grade]:
        if self._steps is None:
            prompt = f"List what to check in order to rate a reply on this criterion:\n{self.criterion}\n\n"
            [answer] = await answers(self.model, [Ask(prompt + form_of(_Steps), _Steps)])
            if answer.error:
                return [Grade(None, error=f"in writing its steps, {answer.error}") for _ in completions]
            self._steps = answer.value.steps
        return await super().__call__(completions, **columns)

    def ask(self, case: Case) -> Ask:
        lines = [
            f"Rate the assistant's reply from {self.low} (worst) to {self.high} (best) on this criterion:",
            self.criterion,
            *(f"Check: {step}" for step in self._steps or ()),
            *(f"A rating of {level} means: {meaning}" for level, meaning in (self.levels or {}).items()),
        ]
        prompt = _prompt("\n".join(lines), self._examples, case, self._output)
        return Ask(prompt, self._output, tuple(range(self.low, self.high + 1)))

    def grade(self, answer: Answer) -> Grade:
        score = float(answer.value.score)
        if np.isfinite(odds := np.array(list(answer.odds.values()))).any():
            score = float(np.average(list(answer.odds), weights=np.exp(odds - odds.max())))
        return Grade(
            (score - self.low) / (self.high - self.low) if self.rescale else score, answer.value.reasoning
        )


class TemplatedJudge(Judge):
    """A judge whose whole prompt you write.

    Args:
        model: A `LocalModel` or an `Endpoint`. A Hub name or a folder stands for a `LocalModel`.
        template: Jinja, with `turns`, `context`, `request`, `reply`, `row`, `output_schema` and `variables`.
        output: A pydantic model with a number as its `score`. Defaults to `reasoning` and `score`.
        variables: More names for the template.
    """

    def __init__(
        self,
        model: JudgeSource,
        template: str,
        output: type[BaseModel] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        self.template, self.output, self.variables = template, output or Scored, dict(variables or {})
        require(
            hasattr(self.output, "score") or "score" in self.output.model_fields, "output must have a score."
        )
        jinja = ImmutableSandboxedEnvironment(undefined=StrictUndefined)
        try:
            self._jinja = jinja.from_string(template)
        except TemplateError as error:
            raise UsageError(f"The judge's template is not valid Jinja: {error}.") from None
        require(
            meta.find_undeclared_variables(jinja.parse(template)) & {"reply", "turns"},
            "The judge's template must show what is judged, with {{ reply }} or {{ turns }}.",
        )
        super().__init__(model)

    def check(self, row: Row) -> None:
        [case] = cases_of(
            ["A reply."],
            {"prompts": ["A request."]} | {name: [value] for name, value in row.items() if name != "prompts"},
        )
        try:
            self.ask(case)
        except TemplateError as error:
            if "has no element" not in str(error):  # The real conversation may be longer.
                raise RowError(f"the judge's template fails on it: {error}") from None

    def ask(self, case: Case) -> Ask:
        prompt = self._jinja.render(self.variables | vars(case) | {"output_schema": outline(self.output)})
        return Ask(
            prompt if "output_schema" in self.template else f"{prompt}\n\n{form_of(self.output)}", self.output
        )

    def grade(self, answer: Answer) -> Grade:
        return Grade(
            answer.value.score, str(getattr(answer.value, "reasoning", answer.value.model_dump_json()))
        )


def _worked(examples: Sequence[Mapping[str, Any]], output: type[BaseModel]) -> list[str]:
    try:
        shown = [
            ({name: each[name] for name in ("request", "reply")}, output.model_validate(each))
            for each in examples
        ]
    except (KeyError, TypeError, ValueError) as error:
        names = ", ".join(["request", "reply", *output.model_fields])
        raise UsageError(f"Each of the judge's examples needs a valid {names}.") from error
    return [
        f"An example: {json.dumps(given, ensure_ascii=False)}\nIts answer: {answer.model_dump_json()}"
        for given, answer in shown
    ]


def _prompt(task: str, examples: list[str], case: Case, output: type[BaseModel]) -> str:
    """What all samples share comes first, so that it is read once."""
    return "\n\n".join(
        [task, *examples, material(conversation=case.context, reply=case.reply), form_of(output)]
    )
