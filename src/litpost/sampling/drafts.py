"""Completions while they are being written."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from litpost.errors import require
from litpost.sampling.choice import UNIFORMS_PER_TOKEN, choose
from litpost.sampling.interface import Completion, Request, SamplingRules
from litpost.sampling.stops import has_stopped
from litpost.seeding import generator


class Draft:
    def __init__(self, request: Request) -> None:
        self.prompt = request.prompt
        self.random = generator(request.seed)
        self.completion = Completion()
        self.is_done = False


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
    tokens, log_probs = choose(logits, torch.from_numpy(uniforms).to(logits.device), rules)
    for draft, token, log_prob in zip(drafts, tokens.tolist(), log_probs.tolist(), strict=True):
        require(
            not math.isnan(log_prob), "The model's logits are not finite. If training diverged, lower lr."
        )
        completion = draft.completion
        completion.ids.append(token)
        completion.log_probs.append(log_prob)
        completion.finished = has_stopped(completion.ids, rules, tokenizer)
        draft.is_done = completion.finished or len(completion.ids) == rules.max_new_tokens
