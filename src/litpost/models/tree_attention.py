"""Attention over a prefix tree: each token sees its ancestors and nothing else."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from litpost.data.tree import PrefixTree
from litpost.hardware import quick_fp32_products, to_device
from litpost.models.attention import (
    LayerOptions,
    additive_mask,
    attention_scores,
    attention_weights,
)
from litpost.models.flash_attention import FlashRuns, flash_attention_works

# Queries in one tile. Small tiles waste less on masked pairs; large ones launch fewer kernels.
_TILE_ON_CPU, _TILE_ELSEWHERE = 128, 1024
# Queries and keys come in multiples of this, because oneDNN compiles a kernel for each new shape.
_SHAPE_STEP = 16
# A tile with more keys than this recomputes its weights in the backward pass, so memory stays linear.
_MOST_KEYS_KEPT = 512


class TreeAttention:
    """One FlashAttention call where that can run, and tiles of plain matrix products everywhere else."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self.tree = tree
        self.device = device
        self._tiles: dict[int | None, list[_Tile]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        if flash_attention_works(query, key, value, options):
            return self._runs.attend(query, key, value, options)
        if options.window not in self._tiles:
            self._tiles[options.window] = _cut_tiles(self.tree, options.window, self.device)
        keep = torch.is_grad_enabled()
        return _TiledAttention.apply(query, key, value, self._tiles[options.window], options, keep)

    @cached_property
    def _runs(self) -> FlashRuns:
        return FlashRuns(self.tree, self.device)


@dataclass(frozen=True)
class _Tile:
    queries: slice
    keys: Tensor
    mask: Tensor  # [queries, 1, keys]

    def rows(self, grouped: Tensor) -> Tensor:
        """[key heads, tokens, group, size] to [key heads, this tile's queries x group, size]."""
        return grouped[:, self.queries].flatten(1, 2)

    def weights(self, queries: Tensor, keys: Tensor, options: LayerOptions) -> tuple[Tensor, Tensor]:
        """The softmax weights, and what `attention_weights` leaves of the scores."""
        with quick_fp32_products(keys.device):
            scores = attention_scores(queries, keys)
        weights = attention_weights(scores.unflatten(1, (len(self.mask), -1)), self.mask, options, keys.dtype)
        return weights.flatten(1, 2), scores


def _tile_bounds(tree: PrefixTree, size: int) -> list[int]:
    """A tile ends just after a run where it can, because the next run has no use for that one's keys."""
    run_ends = np.cumsum([length for length, _ in tree.runs])
    run_ends += -run_ends % _SHAPE_STEP
    bounds = [0]
    while (start := bounds[-1]) < len(tree):
        near = run_ends[(run_ends >= start + max(size // 4, 1)) & (run_ends <= start + size * 5 // 4)]
        bounds.append(min(int(near[-1]) if len(near) else start + size, len(tree)))
    return bounds


def _cut_tiles(tree: PrefixTree, window: int | None, device: torch.device) -> list[_Tile]:
    ends, positions = (to_device(array, device) for array in (tree.subtree_ends, tree.positions))
    size, tiles = _TILE_ON_CPU if device.type == "cpu" else _TILE_ELSEWHERE, []
    for start, stop in pairwise(_tile_bounds(tree, size)):
        # In depth-first order, a tile needs only its own nodes and the ancestors of its first.
        needed = tree.subtree_ends[:stop] > start
        if window is not None:
            needed &= tree.positions[:stop] > tree.positions[start:stop].min() - window
        real = np.flatnonzero(needed)
        keys = to_device(np.pad(real, (0, -len(real) % _SHAPE_STEP)), device)
        queries = torch.arange(start, stop, device=device)[:, None]
        allowed = (keys <= queries) & (queries < ends[keys])
        allowed[:, len(real) :] = False
        if window is not None:
            allowed &= positions[queries] - positions[keys] < window
        tiles.append(_Tile(slice(start, stop), keys, additive_mask(allowed)[:, None]))
    return tiles


def _grouped(tensor: Tensor, key_heads: int) -> Tensor:
    """[tokens, heads, size] to [key heads, tokens, group, size]: a group of heads is one matrix product."""
    return tensor.unflatten(1, (key_heads, -1)).transpose(0, 1).contiguous()


def _ungrouped(parts: list[Tensor], group: int) -> Tensor:
    return torch.cat([part.unflatten(1, (-1, group)).transpose(0, 1) for part in parts]).flatten(1, 2)


class _TiledAttention(torch.autograd.Function):
    """PyTorch's fused CPU attention has no soft cap, and its bf16 backward is slower than these products."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        tiles: list[_Tile],
        options: LayerOptions,
        keep: bool,
    ) -> Tensor:
        query = _grouped(query, key.shape[1])
        key, value = key.transpose(0, 1).contiguous(), value.transpose(0, 1).contiguous()
        outputs, kept = [], []
        for tile in tiles:
            weights, _ = tile.weights(tile.rows(query), key.index_select(1, tile.keys), options)
            outputs.append(weights @ value.index_select(1, tile.keys))
            kept.append(
                weights if keep and len(tile.keys) <= _MOST_KEYS_KEPT and not options.softcap else None
            )
        ctx.save_for_backward(query, key, value, *kept)
        ctx.tiles, ctx.options = tiles, options
        return _ungrouped(outputs, query.shape[2])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *kept = ctx.saved_tensors
        options = ctx.options
        gradient = _grouped(gradient, len(key))
        query_gradients = []
        key_gradient, value_gradient = (torch.zeros_like(each, dtype=torch.float32) for each in (key, value))
        for tile, weights in zip(ctx.tiles, kept, strict=True):
            queries, output_gradient, keys = (
                tile.rows(query),
                tile.rows(gradient),
                key.index_select(1, tile.keys),
            )
            if weights is None:
                weights, tanh = tile.weights(queries, keys, options)
            weight_gradient = output_gradient @ value.index_select(1, tile.keys).mT
            score_gradient = torch._softmax_backward_data(weight_gradient, weights, -1, weights.dtype)
            if options.softcap:
                score_gradient *= 1 - tanh.square()
            query_gradients.append(score_gradient @ keys)
            key_gradient.index_add_(1, tile.keys, (score_gradient.mT @ queries).float())
            value_gradient.index_add_(1, tile.keys, (weights.mT @ output_gradient).float())
        return (
            _ungrouped(query_gradients, query.shape[2]).mul_(options.scale),
            key_gradient.mul_(options.scale).transpose(0, 1),
            value_gradient.transpose(0, 1),
            None,
            None,
            None,
        )
