"""Attention for one new token in each row of the cache."""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from litpost.hardware import to_device
from litpost.models.attention import (
    LayerOptions,
    additive_mask,
    attention_scores,
    attention_weights,
)
from litpost.sampling.cache import Cache


class DecodeAttention:
    """Stores each row's new token, then attends to the row's prompt and its own tokens in one softmax.

    With `few_shapes`, counts are rounded up to powers of two. The added rows use free slots.
    """

    def __init__(self, cache: Cache, few_shapes: bool = False) -> None:
        def rounded(count: int, most: int) -> int:
            return min(1 << (count - 1).bit_length(), most) if few_shapes else count

        self.cache, self.device = cache, cache.rows.tensors[0].device
        self.owners = np.array(cache.prompt_of_row)
        self.rows = rounded(len(self.owners), cache.rows.slots)
        self.prompts = rounded(len(cache.prompts.lengths), cache.prompts.slots)
        self.seats = rounded(int(np.bincount(self.owners).max()), self.rows)  # A prompt's most rows.
        self.shape = self.rows, self.prompts, self.seats, cache.rows.width, cache.prompts.width
        prompt_lengths, self.offsets = np.zeros((2, self.rows), np.int64)
        prompt_lengths[: len(self.owners)] = np.array(cache.prompts.lengths)[self.owners]
        self.offsets[: len(self.owners)] = np.array(cache.rows.lengths) - 1
        self.positions = to_device(prompt_lengths + self.offsets, self.device)
        self._masks: dict[tuple[int | None, int], Tensor] = {}
        self._layouts: dict[int, list[Tensor]] = {}
        self.rewound()

    def rewound(self) -> Self:
        """Its next call is for the first layer."""
        self._stored = zip(
            self.cache.prompts.first(self.prompts), self.cache.rows.first(self.rows), strict=True
        )
        return self

    def become(self, later: Self) -> None:
        """Gives the tensors that its calls have read the values of a step of the same shape."""
        for kind, mask in self._masks.items():
            mask.copy_(later._mask(*kind))
        for heads, layout in self._layouts.items():
            for kept, new in zip(layout, later._layout(heads), strict=True):
                kept.copy_(new)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        rows, heads, size = key.shape
        new_places, by_prompt, by_row = self._layout(heads)
        (prompt_keys, keys), (prompt_values, values) = next(self._stored), next(self._stored)
        keys.view(-1, size).index_put_((new_places,), key)
        values.view(-1, value.shape[2]).index_put_((new_places,), value)
        # The query heads that share a key head are that head's queries.
        group = query.shape[1] // heads
        query = query.reshape(-1, group, size)

        def for_prompts(left: Tensor) -> Tensor:
            return left.index_select(0, by_prompt).view(-1, self.seats * group, left.shape[2])

        def for_rows(product: Tensor) -> Tensor:
            return product.view(-1, group, product.shape[2]).index_select(0, by_row)

        parts = [for_rows(attention_scores(for_prompts(query), prompt_keys)), attention_scores(query, keys)]
        weights = attention_weights(
            torch.cat(parts, 2), self._mask(options.window, heads), options, value.dtype
        )
        prompt_weights, row_weights = weights.split_with_sizes([prompt_keys.shape[1], keys.shape[1]], 2)
        output = for_rows(torch.bmm(for_prompts(prompt_weights), prompt_values))
        return output.add_(torch.bmm(row_weights, values)).view(rows, -1, output.shape[2])

    def _layout(self, heads: int) -> list[Tensor]:
        """For each (row, head): its new token's place, and the indices that regroup it by prompt and back."""
        if heads not in self._layouts:
            owners, order = self.owners, np.argsort(self.owners, kind="stable")
            seats = np.empty_like(owners)
            seats[order] = np.arange(len(owners)) - np.searchsorted(owners[order], owners[order])
            taken = ((owners[:, None] * heads + np.arange(heads)) * self.seats + seats[:, None]).ravel()
            # Empty seats and added rows compute something that nobody reads.
            by_prompt, by_row = (
                np.zeros(each * heads, np.int64) for each in (self.prompts * self.seats, self.rows)
            )
            by_prompt[taken], by_row[: len(taken)] = np.arange(len(taken)), taken
            new_places = (
                np.arange(len(by_row)).reshape(-1, heads) * self.cache.rows.width + self.offsets[:, None]
            )
            self._layouts[heads] = [to_device(each, self.device) for each in (new_places, by_prompt, by_row)]
        return self._layouts[heads]

    def _mask(self, window: int | None, heads: int) -> Tensor:
        if (window, heads) not in self._masks:
            in_prompt, in_row = (
                torch.arange(shelf.width, device=self.device)
                for shelf in (self.cache.prompts, self.cache.rows)
            )
            offsets = to_device(self.offsets[:, None], self.device)
            positions = self.positions[:, None]
            behind = torch.cat(
                [(positions - in_prompt).where(in_prompt < positions - offsets, -1), offsets - in_row], 1
            )
            allowed = (behind >= 0) & (behind < window) if window else behind >= 0
            self._masks[window, heads] = additive_mask(allowed).repeat_interleave(heads, 0)[:, None]
        return self._masks[window, heads]
