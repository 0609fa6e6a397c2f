"""A trained reward model as a grader."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from litpost.data import ChatFormat, Planner, Rating
from litpost.data.exchanges import Exchange
from litpost.data.preferences import scored_sequence
from litpost.data.rows import Content
from litpost.distributed import Ranks
from litpost.errors import require, require_count
from litpost.graders.interface import Grade, Grader, Scores, reply_text
from litpost.hardware import default_micro_batch_tokens
from litpost.models import Backbone, Runners, context_length, frozen_copy, load_tokenizer, vocabulary_size
from litpost.models.loading import ModelSource, TokenizerSource, backbone_of
from litpost.models.roles import load_plain
from litpost.models.scalars import scalars


class RewardModel(Grader):
    """The score that a sequence classifier gives the prompt and its completion, in its own chat template.

    Args:
        model: A one-label decoder, as `RewardModeling` exports: a Hub name, a folder or a loaded model.
        tokenizer: A name, a folder or a loaded tokenizer. Needed with a loaded model.
        chat_template_kwargs: As in the `ChatData` that the model was trained on.
        raw_prompts: Likewise.
        micro_batch_tokens: The most tokens in one forward pass.
    """

    keeps_own_deadline = True

    def __init__(
        self,
        model: ModelSource,
        tokenizer: TokenizerSource | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        raw_prompts: bool = False,
        micro_batch_tokens: int | None = None,
    ) -> None:
        if micro_batch_tokens is not None:
            require_count("micro_batch_tokens", micro_batch_tokens)
        self.model = frozen_copy(load_plain(model, "reward model", classifier=True))
        self.model.get_submodule("score").float()
        self.chat_template_kwargs, self.raw_prompts = chat_template_kwargs or {}, raw_prompts
        self.chat = ChatFormat(
            load_tokenizer(tokenizer, model),
            self.chat_template_kwargs,
            raw_prompts,
            vocabulary_size(self.model),
        )
        self.micro_batch_tokens = micro_batch_tokens
        self._runners = Runners()

    def place(self, device: torch.device, dtype: torch.dtype) -> None:
        self._runners = Runners(dtype)
        self.model.to(device)

    @torch.no_grad()
    def __call__(self, completions: Sequence[Content], **columns: Any) -> Scores:
        tools, settings = (
            columns.get(name) or [None] * len(completions) for name in ("tools", "chat_template_kwargs")
        )
        chats = [self.chat.for_row({"chat_template_kwargs": each}) for each in settings]
        rows = [
            self._encode(*each) for each in zip(columns["prompts"], completions, tools, chats, strict=True)
        ]
        device = self.model.device
        backbone = self._runners.of(backbone_of(self.model), Backbone, device)
        budget = self.micro_batch_tokens or default_micro_batch_tokens(device)
        scores: dict[Rating, float] = {}
        for pack in Planner(Ranks(), budget, backbone.packed, device).packs(rows):
            found = scalars(self.model.get_submodule("score"), backbone.states(pack))
            require(found.isfinite().all(), "The reward model gave a score that is not finite.")
            scores |= zip(pack.items, found.tolist(), strict=True)
        return [Grade(scores[row], f"The reward model read {row.length} tokens.") for row in rows]

    def _encode(self, prompt: Content, completion: Content, tools: Any, chat: ChatFormat) -> Rating:
        # The model may have continued the prompt's last turn.
        if not isinstance(prompt, str) and prompt[-1]["role"] == "assistant":
            prompt, completion = prompt[:-1], prompt[-1]["content"] + reply_text(completion)
        while not isinstance(completion, str) and completion[-1]["role"] != "assistant":
            completion = completion[:-1]  # An environment's last word.
        pad_id = getattr(self.model.config.get_text_config(), "pad_token_id", None)
        exchange = Exchange.of(prompt, completion, chat, tools)
        row = Rating([scored_sequence(exchange, chat, pad_id)], 0.0)
        limit = context_length(self.model) or row.length
        require(
            row.length <= limit,
            f"A prompt and its completion make {row.length} tokens, but the reward model takes {limit}. "
            "Lower max_length or max_new_tokens.",
        )
        return row
