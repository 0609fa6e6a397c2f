"""Decoding attention as loops that Numba compiles. A bf16 number is the upper half of an fp32 one."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import carray, cfunc, njit, types

from litpost.hardware import openmp

# Sums may be reordered, so that they fill vectors. NaN and infinity still spread.
_FAST = {"reassoc", "contract"}
_LOWEST_EXPONENT = np.float32(-87)
_LOG_2 = np.float32(np.log(2))
_SERIES = tuple(np.float32(1 / factorial) for factorial in (720, 120, 24, 6, 2, 1, 1))
_inlined: Callable[[Any], Any] = njit(fastmath=_FAST, error_model="numpy", forceinline=True)


@_inlined
def _widened(bits: Any) -> Any:
    return np.uint32(bits << 16).view(np.float32)


@_inlined
def _exp(x: Any) -> Any:
    """For x <= 0, to about six digits. A call to the C library's would take one number at a time."""
    x = _LOWEST_EXPONENT if x < _LOWEST_EXPONENT else x
    doublings = np.rint(x * np.float32(1 / _LOG_2))
    rest, total = x - doublings * _LOG_2, np.float32(0)
    for index in range(len(_SERIES)):
        total = total * rest + _SERIES[index]
    return total * np.int32((np.int32(doublings) + 127) << 23).view(np.float32)


@_inlined
def _tanh(x: Any) -> Any:
    small = _exp(np.float32(-2) * abs(x))
    return np.copysign((np.float32(1) - small) / (np.float32(1) + small), x)


@njit(fastmath=True)
def _peak(scores: Any) -> Any:
    """It may pass over a NaN, which lets it fill vectors."""
    peak = scores[0]
    for token in range(len(scores)):
        peak = max(peak, scores[token])
    return peak


@_inlined
def _softmax(scores: Any, cap: Any) -> None:
    """In place. Under a soft cap, the scores have been divided by it."""
    if cap:
        for token in range(len(scores)):
            scores[token] = cap * _tanh(scores[token])
    peak, total = _peak(scores), np.float32(0)
    for token in range(len(scores)):
        scores[token] = _exp(scores[token] - peak)
        total += scores[token]
    share = np.float32(1) / total
    for token in range(len(scores)):
        scores[token] *= share


@cache
def attention_kernel(heads: int, group: int, size: int, value_size: int) -> Any:
    """What each thread runs, given the addresses that `CpuDecodeAttention` lists.

    The sizes are constants, so that loops over them are unrolled.
    """
    library = openmp()
    assert library is not None
    this_thread, all_threads = library.omp_get_thread_num, library.omp_get_num_threads

    @njit(fastmath=_FAST, error_model="numpy")
    def attend(query: Any, keys: Any, values: Any, factor: Any, cap: Any, output: Any) -> None:
        """The queries of one key head. `keys` and `values` are pairs: the prompt's, then the row's own."""
        queries, in_prompt = np.empty((group, size), np.float32), len(keys[0])
        for seat in range(group):
            for at in range(size):
                queries[seat, at] = _widened(query[seat, at])
        weights = np.empty((group, in_prompt + len(keys[1])), np.float32)
        for side in range(2):
            part = keys[side]
            for token in range(len(part)):
                for seat in range(group):
                    score = np.float32(0)
                    for at in range(size):
                        score += queries[seat, at] * _widened(part[token, at])
                    weights[seat, side * in_prompt + token] = score * factor
        for seat in range(group):
            _softmax(weights[seat], cap)
        output.fill(0)
        for side in range(2):
            part = values[side]
            for token in range(len(part)):
                for seat in range(group):
                    weight = weights[seat, side * in_prompt + token]
                    for at in range(value_size):
                        output[seat, at] += weight * _widened(part[token, at])

    @cfunc(types.void(types.CPointer(types.voidptr)), error_model="numpy")
    def run_share(addresses: Any) -> None:
        rows, prompts, prompt_width, row_width = carray(addresses[0], 4, np.int64)
        factor, cap = carray(addresses[1], 2, np.float32)
        spans = carray(addresses[2], (rows, 5), np.int64)
        query = carray(addresses[3], (rows, heads, group, size), np.uint16)
        key = carray(addresses[4], (rows, heads, size), np.uint16)
        value = carray(addresses[5], (rows, heads, value_size), np.uint16)
        prompt_keys = carray(addresses[6], (prompts, heads, prompt_width, size), np.uint16)
        keys = carray(addresses[7], (rows, heads, row_width, size), np.uint16)
        prompt_values = carray(addresses[8], (prompts, heads, prompt_width, value_size), np.uint16)
        values = carray(addresses[9], (rows, heads, row_width, value_size), np.uint16)
        output = carray(addresses[10], (rows, heads, group, value_size), np.float32)
        for task in range(this_thread(), rows * heads, all_threads()):
            head, row = divmod(task, rows)
            prompt, prompt_start, prompt_end, start, end = spans[row]
            for at in range(size):
                keys[row, head, end - 1, at] = key[row, head, at]
            for at in range(value_size):
                values[row, head, end - 1, at] = value[row, head, at]
            attend(
                query[row, head],
                (prompt_keys[prompt, head][prompt_start:prompt_end], keys[row, head][start:end]),
                (prompt_values[prompt, head][prompt_start:prompt_end], values[row, head][start:end]),
                factor,
                cap,
                output[row, head],
            )

    return run_share
