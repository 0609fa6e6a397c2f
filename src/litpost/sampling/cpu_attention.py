"""Attention for one new token in each row of a bf16 cache, on a CPU."""

import ctypes

import numpy as np
import torch
from torch import Tensor

from litpost.hardware import openmp
from litpost.models.attention import LayerOptions
from litpost.sampling.cache import Cache


class CpuDecodeAttention:
    """Does what `DecodeAttention` does, whose products are too small for a CPU's matrix libraries."""

    @staticmethod
    def can_read(cache: Cache) -> bool:
        if not all(each.is_cpu and each.dtype == torch.bfloat16 for each in cache.rows.tensors):
            return False
        import numba  # Only here and below, so that other runs need not load it.

        return openmp() is not None and not numba.config.DISABLE_JIT

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.prompt_lengths = np.array(cache.prompts.lengths, np.int64)[cache.prompt_of_row]
        self.lengths = np.array(cache.rows.lengths, np.int64)
        self.positions = torch.from_numpy(self.prompt_lengths + self.lengths - 1)
        self._stored = zip(cache.prompts.tensors, cache.rows.tensors, strict=True)
        self._layouts: dict[LayerOptions, list[Tensor]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        from litpost.sampling.cpu_kernel import attention_kernel

        (prompt_keys, keys), (prompt_values, values) = next(self._stored), next(self._stored)
        rows, (_, heads, _, size), value_size = len(self.lengths), keys.shape, values.shape[3]
        group, library = query.shape[1] // heads, openmp()
        # The kernel trusts these, and that the cache is contiguous.
        assert library and query.dtype == key.dtype == value.dtype == torch.bfloat16
        assert query.shape == (rows, heads * group, size)
        assert key.shape == (rows, heads, size) and value.shape == (rows, heads, value_size)
        # It cannot raise either, so a row that it fails to compute must not look like a result.
        output = query.new_full((rows, heads * group, value_size), torch.nan, dtype=torch.float32)
        new = query.contiguous(), key.contiguous(), value.contiguous()
        tensors = *self._layout(options), *new, prompt_keys, keys, prompt_values, values, output
        addresses = (ctypes.c_void_p * len(tensors))(*map(Tensor.data_ptr, tensors))
        kernel = attention_kernel(heads, group, size, value_size)
        library.GOMP_parallel(kernel.ctypes, addresses, torch.get_num_threads(), 0)
        return output.to(value.dtype)

    def _layout(self, options: LayerOptions) -> list[Tensor]:
        """The cache's sizes, the scores' factors, and what each row sees of its prompt and of itself."""
        if options not in self._layouts:
            cache, totals = self.cache, self.prompt_lengths + self.lengths
            unseen = np.maximum(totals - (options.window or totals), 0)
            in_prompt = np.minimum(unseen, self.prompt_lengths)
            spans = cache.prompt_of_row, in_prompt, self.prompt_lengths, unseen - in_prompt, self.lengths
            arrays = (
                np.array([len(totals), cache.prompts.slots, cache.prompts.width, cache.rows.width], np.int64),
                np.array([options.scale / (options.softcap or 1), options.softcap or 0], np.float32),
                np.stack(spans, 1),
            )
            self._layouts[options] = [torch.from_numpy(each) for each in arrays]
        return self._layouts[options]
