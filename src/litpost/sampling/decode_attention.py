"""Attention for one new token in each row of the cache."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from litpost.models.attention import (
    LayerOptions,
    additive_mask,
    attention_scores,
    attention_weights,
    for_scores,
)
from litpost.sampling.cache import Cache


class DecodeAttention:
    """Stores each row's new token, then attends to the row's prompt and its own tokens in one softmax."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.device = cache.rows.tensors[0].device
        self.stored = zip(cache.prompts.tensors, cache.rows.tensors, strict=True)
        self.prompt_lengths = np.array(cache.prompts.lengths)[cache.prompt_of_row]
        self.offsets = np.array(cache.rows.lengths) - 1
        self.positions = torch.from_numpy(self.prompt_lengths + self.offsets).to(self.device)
        self._masks: dict[int | None, Tensor] = {}
        self._layouts: dict[int, list[Tensor]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        rows, heads, _ = key.shape
        prompts = len(self.cache.prompts.lengths)
        new_places, by_prompt, by_row = self._layout(heads)
        (prompt_keys, keys), (prompt_values, values) = next(self.stored), next(self.stored)
        for stored, new in ((keys, for_scores(key)), (values, value)):
            stored.flatten(0, 2).index_copy_(0, new_places, new.flatten(0, 1))

        def with_prompts(
            multiply: Callable[[Tensor, Tensor], Tensor], left: Tensor, stored: Tensor
        ) -> Tensor:
            """Regroups `left`, [rows x heads, group, n], by prompt for the product, and back."""
            regrouped = left.index_select(0, by_prompt).view(prompts * heads, -1, left.shape[2])
            product = multiply(regrouped, stored[:prompts].flatten(0, 1))
            return product.view(-1, left.shape[1], product.shape[2]).index_select(0, by_row)

        # The query heads that share a key head are that head's queries.
        query = for_scores(query).reshape(rows * heads, -1, query.shape[2])
        prompt_scores = with_prompts(attention_scores, query, prompt_keys)
        scores = torch.cat([prompt_scores, attention_scores(query, keys[:rows].flatten(0, 1))], 2)
        mask = self._mask(options.window)
        weights = attention_weights(scores.view(rows, -1, scores.shape[2]), mask, options, value.dtype)
        prompt_weights, row_weights = weights.view_as(scores).split(
            [prompt_scores.shape[2], keys.shape[2]], 2
        )
        output = with_prompts(torch.bmm, prompt_weights, prompt_values)
        output += torch.bmm(row_weights, values[:rows].flatten(0, 1))
        return output.view(rows, -1, output.shape[2])

    def _layout(self, heads: int) -> list[Tensor]:
        """For each (row, head): its new token's place, and the indices that regroup it by prompt and back."""
        if heads not in self._layouts:
            owners = np.array(self.cache.prompt_of_row)
            order = np.argsort(owners, kind="stable")
            seats = np.empty_like(owners)
            seats[order] = np.arange(len(owners)) - np.searchsorted(owners[order], owners[order])
            by_row = (
                (owners[:, None] * heads + np.arange(heads)) * (seats.max() + 1) + seats[:, None]
            ).ravel()
            by_prompt = np.zeros((owners.max() + 1) * heads * (seats.max() + 1), dtype=np.int64)
            by_prompt[by_row] = np.arange(len(by_row))  # Empty seats compute something that nobody reads.
            new_places = np.arange(len(by_row)) * self.cache.rows.width + self.offsets.repeat(heads)
            self._layouts[heads] = [
                torch.from_numpy(each).to(self.device) for each in (new_places, by_prompt, by_row)
            ]
        return self._layouts[heads]

    def _mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            in_prompt, in_row = np.arange(self.cache.prompts.width), np.arange(self.cache.rows.width)
            lengths, offsets = self.prompt_lengths[:, None], self.offsets[:, None]
            behind = np.hstack(
                [np.where(in_prompt < lengths, lengths + offsets - in_prompt, -1), offsets - in_row]
            )
            allowed = (behind >= 0) & (behind < (window or np.inf))
            self._masks[window] = additive_mask(torch.from_numpy(allowed).to(self.device))[:, None]
        return self._masks[window]
