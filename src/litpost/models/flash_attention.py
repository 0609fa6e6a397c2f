"""A prefix tree as one call of variable-length FlashAttention, on CUDA."""

import inspect
import warnings
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint

from litpost.data.sequences import as_ids
from litpost.data.tree import PrefixTree
from litpost.hardware import to_device
from litpost.models.attention import LayerOptions

# Torch 2.11 takes fewer key heads than query heads without being told.
_GROUPED_HEADS: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)


class FlashRuns:
    """Each run of the tree is a sequence whose queries are the run and whose keys are its whole path.

    The kernel aligns the last query with the last key, so its causal mask and its window follow positions.
    """

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        query_counts = [length for length, _ in tree.runs]
        key_counts = [len(path) for _, path in tree.runs]
        self.keys = to_device(np.concatenate([path for _, path in tree.runs]), device)
        self.query_bounds, self.key_bounds = (
            to_device(np.cumsum([0, *counts], dtype=np.int32), device)
            for counts in (query_counts, key_counts)
        )
        self.most_queries, self.most_keys = max(query_counts), max(key_counts)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        # Each run gets a copy of its prefix's keys. Where those are many, do not keep them for every layer.
        if torch.is_grad_enabled() and len(self.keys) > 2 * len(key):
            return checkpoint(
                self._attend, query, key, value, options, use_reentrant=False, preserve_rng_state=False
            )
        return self._attend(query, key, value, options)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        output = varlen_attn(
            query.contiguous(),
            key[self.keys],
            value[self.keys],
            self.query_bounds,
            self.key_bounds,
            self.most_queries,
            self.most_keys,
            scale=options.scale,
            window_size=(-1 if options.window is None else options.window - 1, 0),
            **_GROUPED_HEADS,
        )
        assert isinstance(output, Tensor)
        return output


def flash_attention_works(query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> bool:
    if not query.is_cuda or query.dtype == torch.float32 or options.softcap or key.shape != value.shape:
        return False
    return _passes_check(query.device, query.dtype, query.shape[1], *key.shape[1:])


@cache
def _passes_check(device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, size: int) -> bool:
    """Whether the kernel runs for this card and shape, and agrees with plain attention, gradients too."""
    try:
        # Called inside a layer: keep the check's own graph out of inference mode and of checkpointing.
        saving = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
        with torch.inference_mode(False), torch.enable_grad(), saving:
            for window in (None, 3):
                compare_with_dense(device, dtype, (heads, key_heads, size), window)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, AssertionError) as error:
        reason = str(error).partition("\n")[0]
        warnings.warn(f"FlashAttention cannot be used ({reason}). Attention will be slower.", stacklevel=1)
        return False
    return True


def compare_with_dense(
    device: torch.device, dtype: torch.dtype, shape: tuple[int, int, int], window: int | None
) -> None:
    heads, key_heads, size = shape
    tree = PrefixTree([as_ids(ids) for ids in ([1, 2, 3, 4, 5, 6], [1, 2, 3, 7, 8], [9, 9])])
    random = torch.Generator().manual_seed(0)
    query, key, value, upstream = (
        torch.randn(len(tree), count, size, generator=random).to(device, dtype).requires_grad_()
        for count in (heads, key_heads, key_heads, heads)
    )
    nodes, positions = np.arange(len(tree)), tree.positions
    allowed = (nodes <= nodes[:, None]) & (nodes[:, None] < tree.subtree_ends)
    allowed &= positions[:, None] - positions < (window or len(tree))
    queries, keys, values = (tensor.float().transpose(0, 1) for tensor in (query, key, value))
    dense = torch.nn.functional.scaled_dot_product_attention(
        queries,
        keys,
        values,
        attn_mask=to_device(allowed, device),
        enable_gqa=True,
    ).transpose(0, 1)
    flash = FlashRuns(tree, device).attend(query, key, value, LayerOptions(size**-0.5, window))
    found, expected = (
        [output, *torch.autograd.grad(output, (query, key, value), upstream)]
        for output in (flash, dense.to(dtype))
    )
    torch.testing.assert_close(found, expected, atol=0.1, rtol=0.05)
