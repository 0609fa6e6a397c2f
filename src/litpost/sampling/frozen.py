"""A language model that is only sampled from: a judge, or one being evaluated."""

from collections.abc import Mapping
from typing import Any

import torch

from litpost.data import ChatFormat
from litpost.data.interactions import InteractionFormat
from litpost.hardware import default_micro_batch_tokens
from litpost.models import (
    LanguageModel,
    Runners,
    context_length,
    frozen_copy,
    load_tokenizer,
    vocabulary_size,
)
from litpost.models.loading import ModelSource, TokenizerSource
from litpost.models.reactive import ReactiveModel, ReactiveRunner
from litpost.models.roles import load_plain
from litpost.sampling import Sampler, declared_stop_ids, sampler_for
from litpost.sampling.reactive import ReactiveSampler


class FrozenModel:
    def __init__(
        self,
        source: ModelSource,
        role: str,
        tokenizer: TokenizerSource | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self.model = frozen_copy(load_plain(source, role, classifier=False))
        self.chat = ChatFormat(
            load_tokenizer(tokenizer, source),
            template_kwargs or {},
            vocabulary_size=vocabulary_size(self.model),
        )
        self.stop_ids = declared_stop_ids(self.model, self.chat)
        # A reactive model's limit is for one interaction, not for the conversation.
        self.context_length = None if isinstance(self.model, ReactiveModel) else context_length(self.model)
        self._runners = Runners()

    def place(self, device: torch.device, dtype: torch.dtype) -> None:
        self._runners = Runners(dtype)
        self.model.to(device)

    @property
    def runner(self) -> LanguageModel:
        return self._runners.of(self.model, LanguageModel, self.model.device)

    @property
    def sampler(self) -> Sampler:
        if isinstance(self.model, ReactiveModel):
            return ReactiveSampler(
                ReactiveRunner(self.model.float(), self._runners.dtype),
                InteractionFormat(self.chat.tokenizer),
            )
        return sampler_for(self.runner, self.chat.tokenizer, default_micro_batch_tokens(self.model.device))
