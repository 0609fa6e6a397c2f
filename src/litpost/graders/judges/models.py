"""The language models that a judge can ask."""

import asyncio
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from threading import Lock
from typing import Any

import numpy as np
import torch

from litpost.data import Demonstration, Planner, TokenSequence
from litpost.data.chat import Message
from litpost.data.sequences import Ids, as_ids, shared_length
from litpost.data.turns import Turns
from litpost.distributed import Ranks
from litpost.errors import RowError, require, require_count
from litpost.graders.service import Service, ServiceError
from litpost.hardware import default_micro_batch_tokens
from litpost.models.loading import ModelSource, TokenizerSource
from litpost.sampling import Request, SamplingRules
from litpost.sampling.frozen import FrozenModel
from litpost.sampling.stops import completion_text

_SCORE = re.compile(r'"score"\s*:\s*(-?\d+)')
_ONE_AT_A_TIME = Lock()


@dataclass(frozen=True)
class Question:
    """`choices` are the integers that the answer's `score` may be, if their odds are wanted."""

    messages: list[Message]
    schema: Mapping[str, Any]
    choices: Sequence[int] = ()


@dataclass(frozen=True)
class Reply:
    """`odds` has the log-probability of each choice that the model could be asked about."""

    text: str = ""
    error: str | None = None
    odds: Mapping[int, float] = field(default_factory=dict)


class JudgeModel(ABC):
    @abstractmethod
    async def answer(self, questions: Sequence[Question]) -> list[Reply]:
        """One reply to each, at temperature 0."""

    def place(self, device: torch.device, dtype: torch.dtype) -> None:  # noqa: B027
        """As for a grader."""


class LocalModel(JudgeModel):
    """A Transformers chat model on the actor's device, sampled as the actor is.

    Args:
        model: A Hub name, a folder or a loaded model.
        tokenizer: A name, a folder or a loaded tokenizer. Needed with a loaded model.
        max_new_tokens: The most tokens in a verdict.
        chat_template_kwargs: Passed to its chat template, as in `{enable_thinking: false}`.
    """

    def __init__(
        self,
        model: ModelSource,
        tokenizer: TokenizerSource | None = None,
        max_new_tokens: int = 512,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        require_count("max_new_tokens", max_new_tokens)
        self._frozen = FrozenModel(model, "judge", tokenizer, chat_template_kwargs)
        require(self._frozen.chat.wraps_strings, "The judge's tokenizer has no chat template.")
        self.model, self.max_new_tokens, self.chat_template_kwargs = (
            self._frozen.model,
            max_new_tokens,
            chat_template_kwargs,
        )
        self._rules = SamplingRules(max_new_tokens, 0.0, stop_ids=self._frozen.stop_ids)
        self._turns = Turns(self._frozen.chat, self._frozen.stop_ids)
        self._room = self._rules.room_for_prompt(self._frozen.context_length) or math.inf

    def place(self, device: torch.device, dtype: torch.dtype) -> None:
        self._frozen.place(device, dtype)

    async def answer(self, questions: Sequence[Question]) -> list[Reply]:
        return await asyncio.to_thread(self._answer, questions)

    def _answer(self, questions: Sequence[Question]) -> list[Reply]:
        chat, replies, prompts = self._frozen.chat, {}, {}
        with _ONE_AT_A_TIME, torch.no_grad():
            for index, question in enumerate(questions):
                try:
                    ids = chat.prompt([self._turns.defused(each) for each in question.messages])
                    if len(ids) > self._room:
                        raise RowError(
                            f"the judge's prompt has {len(ids)} tokens, and there is room for {self._room}"
                        )
                    prompts[index] = ids
                except RowError as error:
                    replies[index] = Reply(error=str(error))
            completions = self._frozen.sampler.sample(
                [Request(ids, (0,)) for ids in prompts.values()], self._rules
            )
            for (index, prompt), completion in zip(prompts.items(), completions, strict=True):
                text = completion_text(completion.ids, self._rules, chat.tokenizer)
                replies[index] = Reply(text, odds=self._odds(prompt, text, questions[index].choices))
        return [replies[index] for index in range(len(questions))]

    def _odds(self, prompt: Ids, text: str, choices: Sequence[int]) -> dict[int, float]:
        """Each choice is put where the model wrote its score, with the character that ends it."""
        if not choices or not (found := [*_SCORE.finditer(text)]):
            return {}
        before, after = text[: found[-1].start(1)], text[found[-1].end() :][:1]
        encode = self._frozen.chat.tokenizer.encode
        versions = [
            as_ids(encode(f"{before}{choice}{after}", add_special_tokens=False)) for choice in choices
        ]
        same = min(shared_length(versions[0], each) for each in versions)
        items = [
            Demonstration([TokenSequence.of_completion(np.concatenate([prompt, each[:same]]), each[same:])])
            for each in versions
        ]
        runner, sums = self._frozen.runner, dict[Demonstration, float]()
        for pack in Planner(
            Ranks(),
            max(default_micro_batch_tokens(runner.device), 2 * len(prompt)),
            runner.packed,
            runner.device,
        ).packs(items):
            sums.update(zip(pack.items, pack.sum_per_item(runner.log_probs(pack)).tolist(), strict=True))
        return {choice: sums.get(item, -math.inf) for choice, item in zip(choices, items, strict=True)}


class Endpoint(JudgeModel):
    """A server with OpenAI's chat completions interface.

    Args:
        url: Its base address, as in `http://localhost:8000/v1`.
        model: The name that it knows the model by.
        key_variable: The environment variable that holds its key. With none, no key is sent.
        max_new_tokens: The most tokens in a verdict.
        concurrency: The most requests at once, from each rank.
        timeout: The deadline of one request, in seconds.
        attempts: How often to try one, in all.
        json_schema: Ask the server to hold its answer to the schema, with `response_format`.
        logprobs: Ask for log-probabilities, from which `RangeJudge` takes an expected score.
        extra_body: More fields for each request. One that is null is left out.
    """

    def __init__(
        self,
        url: str,
        model: str,
        key_variable: str | None = None,
        max_new_tokens: int = 512,
        concurrency: int = 32,
        timeout: float = 120.0,
        attempts: int = 4,
        json_schema: bool = False,
        logprobs: bool = False,
        extra_body: Mapping[str, Any] | None = None,
    ) -> None:
        require_count("max_new_tokens", max_new_tokens)
        self._service = Service(url, key_variable, concurrency, timeout, attempts)
        self.model, self.max_new_tokens = model, max_new_tokens
        self.json_schema, self.logprobs, self.extra_body = json_schema, logprobs, dict(extra_body or {})

    async def answer(self, questions: Sequence[Question]) -> list[Reply]:
        answers = await self._service.post_all(
            "/chat/completions", [self._request(each) for each in questions]
        )
        return [_reply(answer, question) for answer, question in zip(answers, questions, strict=True)]

    def _request(self, question: Question) -> dict[str, Any]:
        request = {
            "model": self.model,
            "messages": question.messages,
            "temperature": 0,
            "max_tokens": self.max_new_tokens,
        }
        if self.json_schema:
            schema = {"name": "verdict", "schema": question.schema}
            request["response_format"] = {"type": "json_schema", "json_schema": schema}
        if self.logprobs and question.choices:
            request |= {"logprobs": True, "top_logprobs": 20}
        return {name: value for name, value in (request | self.extra_body).items() if value is not None}


def _reply(answer: Any, question: Question) -> Reply:
    if isinstance(answer, ServiceError):
        return Reply(error=str(answer))
    try:
        choice = answer["choices"][0]
        text, tokens = choice["message"]["content"] or "", (choice.get("logprobs") or {}).get("content") or []
        return Reply("".join([text]), odds=_listed_odds(tokens, question.choices))
    except (LookupError, TypeError, AttributeError):
        return Reply(error=f"the server's answer is not a chat completion: {answer!r:.200}")


def _listed_odds(tokens: list[dict[str, Any]], choices: Sequence[int]) -> dict[int, float]:
    """From the likeliest tokens at the score. Only a single digit is sure to be one token."""
    found = [*_SCORE.finditer("".join(each["token"] for each in tokens))]
    if not found or not all(0 <= choice <= 9 for choice in choices):
        return {}
    ends = np.cumsum([len(each["token"]) for each in tokens])
    odds: dict[int, float] = {}
    for rival in tokens[int(np.searchsorted(ends, found[-1].start(1), "right"))]["top_logprobs"]:
        for choice in choices:
            if rival["token"].strip() == str(choice):
                odds[choice] = float(np.logaddexp(odds.get(choice, -math.inf), rival["logprob"]))
    return odds
