"""Completions while they are being written."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from litpost.errors import require
from litpost.hardware import default_cache_bytes, to_device
from litpost.models import LanguageModel
from litpost.sampling.choice import UNIFORMS_PER_TOKEN, choose
from litpost.sampling.interface import Completion, Request, SamplingRules
from litpost.sampling.stops import has_stopped
from litpost.seeding import generator

ModelT = TypeVar("ModelT")


class Draft:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.prompt = request.prompt
        self.random = generator(request.seed)
        self.completion = Completion()
        self.is_done = False


@dataclass
class LocalSampler(ABC, Generic[ModelT]):
    """A sampler that runs the model in this process."""

    model: LanguageModel
    tokenizer: PreTrainedTokenizerBase
    pack_tokens: int
    cache_bytes: int | None = None
    _prepared: ModelT | None = field(default=None, init=False)

    @contextmanager
    def session(self, rows: int) -> Iterator[None]:
        if self._prepared is not None or not rows:
            yield
            return
        with torch.inference_mode(), self.prepared(rows) as self._prepared:
            try:
                yield
            finally:
                self._prepared = None

    @abstractmethod
    def prepared(self, rows: int) -> AbstractContextManager[ModelT]:
        """The model in the form that `write` runs."""

    def sample(self, requests: Sequence[Request], rules: SamplingRules) -> list[Completion]:
        drafts = [Draft(request) for request in requests]
        with self.session(len(drafts)):
            if drafts and self._prepared is not None:
                self.write(self._prepared, drafts, rules)
        return [draft.completion for draft in drafts]

    @property
    def cache_budget(self) -> int:
        return self.cache_bytes or default_cache_bytes(self.model.device)

    @abstractmethod
    def write(self, model: ModelT, drafts: list[Draft], rules: SamplingRules) -> None:
        """Extends each draft until it is done."""


def by_prompt(drafts: Sequence[Draft]) -> list[list[Draft]]:
    groups: dict[bytes, list[Draft]] = {}
    for draft in drafts:
        groups.setdefault(draft.prompt.tobytes(), []).append(draft)
    return list(groups.values())


def extend(
    drafts: Sequence[Draft], logits: Tensor, rules: SamplingRules, tokenizer: PreTrainedTokenizerBase
) -> None:
    """Add a token to each draft, from its row of `logits`."""
    uniforms = np.stack([draft.random.random(UNIFORMS_PER_TOKEN, dtype=np.float32) for draft in drafts])
    tokens, log_probs = choose(logits, to_device(uniforms, logits.device), rules)
    # One read from the device. Ids are far below 2^24, so fp32 holds them exactly.
    for draft, (token, log_prob) in zip(drafts, torch.stack([tokens, log_probs], 1).tolist(), strict=True):
        require(
            not math.isnan(log_prob), "The model's logits are not finite. If training diverged, lower lr."
        )
        completion = draft.completion
        completion.ids.append(int(token))
        completion.log_probs.append(log_prob)
        completion.finished = has_stopped(completion.ids, rules, tokenizer)
        draft.is_done = completion.finished or len(completion.ids) in (
            rules.max_new_tokens,
            draft.request.limit,
        )
