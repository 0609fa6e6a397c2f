"""The sampler for models that take the packed route."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from litpost.data.sequences import as_ids
from litpost.hardware import to_device
from litpost.models.attention import Forward, run_backbone
from litpost.sampling.cache import Cache, pop_swapping
from litpost.sampling.cpu_attention import CpuDecodeAttention
from litpost.sampling.decode_attention import DecodeAttention
from litpost.sampling.drafts import Draft, LocalSampler, by_prompt, extend
from litpost.sampling.fused import FusedBackbone, can_fuse
from litpost.sampling.graphs import GraphedSteps, Recorder
from litpost.sampling.interface import SamplingRules
from litpost.sampling.memory import Memory
from litpost.sampling.prefill import Prefilled, read_new, read_on
from litpost.sampling.prepacking import prepacked


class CachedSampler(LocalSampler[Forward]):
    """Reads each distinct prompt once, and gives a finished row's slot to a waiting one."""

    @contextmanager
    def prepared(self, rows: int) -> Iterator[Forward]:
        with self.model.decoding() as model:
            is_fused = can_fuse(model, self.model.source)
            with prepacked(model.get_output_embeddings() if is_fused else model, rows):
                yield FusedBackbone(model, rows) if is_fused else partial(run_backbone, model)

    def write(self, model: Forward, drafts: list[Draft], rules: SamplingRules) -> None:
        assert self.model.head is not None
        # In an episode, thirds go to the cache, to the last turn's memories, and to this turn's.
        has_turns = any(draft.request.memory or draft.request.remember for draft in drafts)
        room = self.cache_budget // (3 if has_turns else 1)
        prompts, opening_lengths, longest_own = self._prefill(model, drafts)
        prompt: Prefilled | None = next(prompts)
        assert prompt is not None
        cache = Cache(
            prompt.memory.opening, opening_lengths, len(drafts), longest_own + rules.max_new_tokens, room
        )
        keeper, step = _Keeper(room), self._stepper(model, cache)
        active: list[Draft] = []
        while active or prompt:
            hidden = []
            if active:
                cache.advance()
                hidden.append(
                    step(to_device([each.completion.ids[-1] for each in active], self.model.device))
                )
            while prompt and (rows := min(cache.free_rows, len(prompt.waiting))):
                cache.admit(prompt.memory, rows)
                keeper.note(prompt.waiting[:rows], prompt.memory)
                hidden.append(prompt.last_hidden.expand(rows, -1))
                active += prompt.waiting[:rows]
                del prompt.waiting[:rows]
                if not prompt.waiting:
                    prompt = next(prompts, None)
            extend(active, self.model.head.logits(torch.cat(hidden)), rules, self.tokenizer)
            for row in reversed(range(len(active))):
                if active[row].is_done:
                    keeper.keep(active[row], cache, row)
                    cache.release(row)
                    pop_swapping(active, row)

    def _stepper(self, model: Forward, cache: Cache) -> Callable[[Tensor], Tensor]:
        """From each row's last token to its hidden state."""
        if isinstance(model, FusedBackbone) and (recorder := Recorder.on(self.model.device)):
            return GraphedSteps(model, cache, recorder)
        kind = CpuDecodeAttention if CpuDecodeAttention.can_read(cache) else DecodeAttention

        def step(tokens: Tensor) -> Tensor:
            attention = kind(cache)
            return model(tokens, attention.positions, attention)

        return step

    def _prefill(self, model: Forward, drafts: list[Draft]) -> tuple[Iterator[Prefilled], list[int], int]:
        """The prompts, the length of each distinct opening, and the most tokens that follow one."""
        new, continued = [], []
        for group in by_prompt(drafts):
            memories = (each.request.memory.before(each.prompt) for each in group if each.request.memory)
            if memory := next(memories, None):
                continued.append((memory, group))
            else:
                new.append(group)

        def own_length(pair: tuple[Memory, list[Draft]]) -> int:
            return len(pair[1][0].prompt) - len(pair[0].opening_ids)

        continued.sort(key=own_length, reverse=True)  # So that the cache is laid out once.
        openings = [*(group[0].prompt for group in new), *(memory.opening_ids for memory, _ in continued)]
        prompts = chain(
            read_on(model, continued, self.pack_tokens, self.model.device),
            read_new(model, new, self.pack_tokens, self.model.device),
        )
        lengths = {ids.tobytes(): len(ids) for ids in openings}
        return prompts, list(lengths.values()), max(map(own_length, continued), default=0)


class _Keeper:
    """Gives finished rows their memory while there is room. The others read their history again."""

    def __init__(self, room: int) -> None:
        self.room = room
        self._openings: dict[bytes, list[Tensor]] = {}
        self._key_of: dict[Draft, bytes] = {}

    def note(self, drafts: list[Draft], memory: Memory) -> None:
        key = memory.opening_ids.tobytes()
        for draft in (each for each in drafts if each.request.remember):
            if key in self._openings or self._fits(memory.opening):
                self._openings.setdefault(key, memory.opening)
                self._key_of[draft] = key

    def keep(self, draft: Draft, cache: Cache, row: int) -> None:
        if draft in self._key_of and self._fits(own := cache.rows.contents(row)):
            ids = np.concatenate([draft.prompt, as_ids(draft.completion.ids[:-1])])
            opening = self._openings[self._key_of[draft]]
            draft.completion.memory = Memory(ids, opening, [each.clone() for each in own])

    def _fits(self, tensors: list[Tensor]) -> bool:
        if fits := (size := sum(each.nbytes for each in tensors)) <= self.room:
            self.room -= size
        return fits
