"""What an episode keeps of the cache between its turns, and attention that reads on from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from litpost.data.sequences import Ids, shared_length
from litpost.hardware import quick_fp32_products
from litpost.models.attention import (
    LayerOptions,
    additive_mask,
    attention_scores,
    attention_weights,
)

_TILE = 256


@dataclass(frozen=True, eq=False)
class Memory:
    """Keys and values of `ids`, layer by layer, each [tokens, heads, head size].

    Attributes:
        opening: Those of the episode's first prompt, which its group shares.
        own: Those of all that came after.
    """

    ids: Ids
    opening: list[Tensor]
    own: list[Tensor]

    @property
    def opening_ids(self) -> Ids:
        return self.ids[: len(self.opening[0])]

    def before(self, prompt: Ids) -> Self | None:
        """The part that `prompt` starts with. Its last token is read again, for the next one's logits."""
        if not (length := shared_length(self.ids, prompt[:-1])):
            return None
        own = max(length - len(self.opening[0]), 0)
        return type(self)(
            prompt[:length], [each[:length] for each in self.opening], [each[:own] for each in self.own]
        )


class ContinuedAttention:
    """For runs of new tokens, each of which follows a memory. `own` collects each run's longer memory."""

    def __init__(self, memories: Sequence[Memory], counts: list[int]) -> None:
        self.memories = memories
        self.counts = counts
        self.own: list[list[Tensor]] = [[] for _ in memories]
        self._masks: dict[tuple[int, int, int | None], Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        outputs, layer = [], len(self.own[0])
        runs = (each.split(self.counts) for each in (query, key, value))
        for memory, own, queries, *new in zip(self.memories, self.own, *runs, strict=True):
            own += [torch.cat([memory.own[layer + side], new[side]]) for side in (0, 1)]
            keys, values = (torch.cat([memory.opening[layer + side], own[layer + side]]) for side in (0, 1))
            for start in range(0, len(queries), _TILE):
                tile = queries[start : start + _TILE]
                end = len(memory.ids) + start + len(tile)
                outputs.append(self._attend(tile, keys[:end], values[:end], options))
        return torch.cat(outputs)

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, options: LayerOptions) -> Tensor:
        """The queries are those of the last keys."""
        count, (length, heads, _) = len(queries), keys.shape
        if (shape := (count, length, options.window)) not in self._masks:
            places = torch.arange(length, device=keys.device)
            behind = places[-count:, None] - places
            self._masks[shape] = additive_mask((behind >= 0) & (behind < (options.window or length)))[:, None]
        grouped = queries.unflatten(1, (heads, -1)).transpose(0, 1).flatten(1, 2)
        with quick_fp32_products(keys.device):
            scores = attention_scores(grouped, keys.transpose(0, 1)).unflatten(1, (count, -1))
        weights = attention_weights(scores, self._masks[shape], options, values.dtype).flatten(1, 2)
        return (weights @ values.transpose(0, 1)).unflatten(1, (count, -1)).transpose(0, 1).flatten(1, 2)
