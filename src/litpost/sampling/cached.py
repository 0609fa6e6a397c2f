"""The sampler for models that take the packed route."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from litpost.data.planning import Cutter
from litpost.data.tree import PrefixTree
from litpost.models.attention import LayerOptions, for_scores, run_backbone
from litpost.models.tree_attention import TreeAttention
from litpost.sampling.cache import Cache, pop_swapping
from litpost.sampling.decode_attention import DecodeAttention
from litpost.sampling.drafts import Draft, LocalSampler, by_prompt, extend
from litpost.sampling.interface import SamplingRules
from litpost.sampling.prepacking import prepacked


@dataclass
class _Prefilled:
    """A prompt that has been read, and its samples that still wait for a slot."""

    keys_and_values: list[Tensor]
    last_hidden: Tensor
    waiting: list[Draft]


class CachedSampler(LocalSampler):
    """Reads each distinct prompt once, and gives a finished row's slot to a waiting one."""

    def write(self, model: PreTrainedModel, drafts: list[Draft], rules: SamplingRules) -> None:
        with prepacked(model, len(drafts)):
            self._decode(model, drafts, rules)

    def _decode(self, model: PreTrainedModel, drafts: list[Draft], rules: SamplingRules) -> None:
        assert self.model.head is not None
        groups = by_prompt(drafts)
        prompts = self._prefill(model, groups)
        prompt: _Prefilled | None = next(prompts)
        assert prompt is not None
        lengths = [len(group[0].prompt) for group in groups]
        cache = Cache(prompt.keys_and_values, lengths, len(drafts), rules.max_new_tokens, self.cache_budget)
        active: list[Draft] = []
        while active or prompt:
            hidden = [self._next_hidden(model, cache, active)] if active else []
            while prompt and (rows := min(cache.free_rows, len(prompt.waiting))):
                cache.admit(prompt.waiting[0].prompt.tobytes(), prompt.keys_and_values, rows)
                hidden.append(prompt.last_hidden.expand(rows, -1))
                active += prompt.waiting[:rows]
                del prompt.waiting[:rows]
                if not prompt.waiting:
                    prompt = next(prompts, None)
            extend(active, self.model.head.logits(torch.cat(hidden)), rules, self.tokenizer)
            for row in reversed(range(len(active))):
                if active[row].is_done:
                    cache.release(row)
                    pop_swapping(active, row)

    def _next_hidden(self, model: PreTrainedModel, cache: Cache, active: list[Draft]) -> Tensor:
        cache.advance()
        attention = DecodeAttention(cache)
        tokens = torch.tensor([draft.completion.ids[-1] for draft in active], device=self.model.device)
        return run_backbone(model, tokens, attention.positions, attention)

    def _prefill(self, model: PreTrainedModel, groups: list[list[Draft]]) -> Iterator[_Prefilled]:
        """Reads prompts as prefix trees, a pack at a time and only when they are next in line."""
        device = self.model.device
        for run in Cutter([[group[0].prompt] for group in groups], share_prefixes=True).under(
            self.pack_tokens
        ):
            tree = PrefixTree([groups[index][0].prompt for index in run])
            attention = _RecordingAttention(tree, device)
            ids, positions = (torch.from_numpy(array).to(device) for array in (tree.ids, tree.positions))
            hidden = run_backbone(model, ids, positions, attention)
            for index, path in zip(run, tree.paths, strict=True):
                nodes = torch.from_numpy(path).to(device)
                recorded = [tensor.index_select(0, nodes) for tensor in attention.recorded]
                yield _Prefilled(recorded, hidden[path[-1]], groups[index])


class _RecordingAttention(TreeAttention):
    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        super().__init__(tree, device)
        self.recorded: list[Tensor] = []

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        self.recorded += [for_scores(key), value]
        return super().__call__(query, key, value, options)
