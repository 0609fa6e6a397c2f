"""The sampler for models that take the padded route."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList

from litpost.hardware import to_device
from litpost.sampling.drafts import Draft, LocalSampler, extend
from litpost.sampling.interface import SamplingRules


class PaddedSampler(LocalSampler[PreTrainedModel]):
    """Lets `generate` keep the model's own kind of cache, while the tokens are chosen as everywhere else.

    A batch holds prompts of one length, because padding on the left leaks into some recurrent layers.
    """

    def prepared(self, rows: int) -> AbstractContextManager[PreTrainedModel]:
        return self.model.decoding()

    def write(self, model: PreTrainedModel, drafts: list[Draft], rules: SamplingRules) -> None:
        by_length: dict[int, list[Draft]] = {}
        for draft in drafts:
            by_length.setdefault(len(draft.prompt), []).append(draft)
        # An estimate from above: a key and a value as wide as the model, in every layer.
        config = model.config.get_text_config()
        token_bytes = 2 * config.num_hidden_layers * config.hidden_size * self.model.dtype.itemsize
        cache_tokens = self.cache_budget // token_bytes
        for length, group in by_length.items():
            rows = max(min(self.pack_tokens // length, cache_tokens // (length + rules.max_new_tokens)), 1)
            for start in range(0, len(group), rows):
                self._generate(model, group[start : start + rows], rules)

    def _generate(self, model: PreTrainedModel, drafts: list[Draft], rules: SamplingRules) -> None:
        def force_our_choice(_: Tensor, logits: Tensor) -> Tensor:
            rows = [row for row, draft in enumerate(drafts) if not draft.is_done]
            if rows:
                extend([drafts[row] for row in rows], logits[rows].float(), rules, self.tokenizer)
            chosen = to_device([draft.completion.ids[-1:] for draft in drafts], logits.device)
            return torch.zeros_like(logits).scatter_(1, chosen, 1.0)

        def all_done(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.full((len(ids),), all(draft.is_done for draft in drafts), device=ids.device)

        ids = to_device([draft.prompt for draft in drafts], self.model.device).long()
        # On the working copy, where it replaces the penalties and cut-offs that the model ships with.
        model.generation_config = GenerationConfig(max_new_tokens=rules.max_new_tokens, use_cache=True)
        model.generate(  # type: ignore[operator]
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            logits_processor=LogitsProcessorList([force_our_choice]),
            stopping_criteria=StoppingCriteriaList([all_done]),
            synced_gpus=False,
        )
