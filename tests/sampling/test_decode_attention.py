"""Both ways to attend to a bf16 cache, against the definition in fp64."""

import numpy as np
import pytest
import torch

from litpost.hardware import openmp
from litpost.models.attention import LayerOptions
from litpost.sampling.cache import Cache, pop_swapping
from litpost.sampling.cpu_attention import CpuDecodeAttention
from litpost.sampling.decode_attention import DecodeAttention
from litpost.sampling.memory import Memory

pytestmark = pytest.mark.skipif(not openmp(), reason="needs OpenMP")

# Key heads, query heads for each, key size, value size and soft cap.
PLAIN, ODD = (2, 3, 64, 64, None), (1, 2, 11, 6, 5.0)


def defined(query, keys, values, options):
    keys, values = (
        each[-(options.window or 0) :].double().repeat_interleave(len(query) // keys.shape[1], 1)
        for each in (keys, values)
    )
    scores = torch.einsum("hd,thd->ht", query.double(), keys) * options.scale
    if options.softcap:
        scores = options.softcap * (scores / options.softcap).tanh()
    return torch.einsum("ht,thd->hd", scores.softmax(-1), values)


def decode(kind, shape, window=None, spread=1.0, key_bias=0.0):
    """What `kind` found and what it should have, while rows join and leave."""
    heads, group, size, value_size, softcap = shape
    random, options = np.random.default_rng(0), LayerOptions(0.25, window, softcap)

    def normal(*sizes, mean=0.0, deviation=1.0):
        return torch.from_numpy(random.normal(mean, deviation, sizes)).bfloat16()

    def stored(tokens):
        return [normal(tokens, heads, size, mean=key_bias), normal(tokens, heads, value_size)]

    lengths = [1, 32, 7, 45]
    cache, rows, found, expected = Cache(stored(1), lengths, 9, 64, 1 << 30), [], [], []
    for step in range(40):
        if step % 10 == 0:
            length, own = lengths[step // 10], step % 20
            memory = Memory(np.arange(length + own), stored(length), stored(own))
            cache.admit(memory, 3)
            rows += [[torch.cat(pair) for pair in zip(memory.opening, memory.own, strict=True)]] * 3
        cache.advance()
        query, new = normal(len(rows), heads * group, size, deviation=spread), stored(len(rows))
        attention = kind(cache)
        assert attention.positions.tolist() == [len(keys) for keys, _ in rows]
        found.append(attention(query, *new, options))
        rows = [[torch.cat([row[at], new[at][[index]]]) for at in (0, 1)] for index, row in enumerate(rows)]
        expected += [defined(each, *row, options) for each, row in zip(query, rows, strict=True)]
        if step % 5 == 4:
            cache.release(leaving := int(random.integers(len(rows))))
            pop_swapping(rows, leaving)
    return torch.cat(found).double(), torch.stack(expected)


@pytest.mark.parametrize("shape", [PLAIN, ODD])
@pytest.mark.parametrize("window", [None, 1, 5, 40])
@pytest.mark.parametrize(("spread", "key_bias"), [(1, 0), (60, 0), (1, 100)])
def test_the_kernel_is_exact_but_for_the_results_rounding(shape, window, spread, key_bias):
    found, expected = decode(CpuDecodeAttention, shape, window, spread, key_bias)
    torch.testing.assert_close(found, expected, rtol=2**-8, atol=3e-4)


@pytest.mark.parametrize("shape", [PLAIN, ODD])
@pytest.mark.parametrize("window", [None, 5])
def test_matrix_products_on_a_bf16_cache_keep_fp32_scores(shape, window):
    found, expected = decode(DecodeAttention, shape, window, key_bias=100)
    torch.testing.assert_close(found, expected, rtol=2**-7, atol=0.015)


def test_the_number_of_threads_changes_no_bit():
    alone, _ = decode(CpuDecodeAttention, PLAIN)
    torch.set_num_threads(5)
    try:
        assert torch.equal(decode(CpuDecodeAttention, PLAIN)[0], alone)
        assert torch.get_num_threads() == 5
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("shape", [PLAIN, ODD])
@pytest.mark.parametrize("place", [0, 20, 44])
def test_a_key_that_is_not_a_number_spreads_to_its_rows_alone(shape, place):
    heads, group, size, value_size, softcap = shape

    def ones(tokens):
        return [torch.ones(tokens, heads, each, dtype=torch.bfloat16) for each in (size, value_size)]

    cache, broken = Cache(ones(1), [45, 3], 2, 1, 1 << 30), ones(45)
    broken[0][place, :, 1] = torch.nan
    for opening in (broken, ones(3)):
        cache.admit(Memory(np.arange(len(opening[0])), opening, ones(0)), 1)
    cache.advance()
    query = torch.ones(2, heads * group, size, dtype=torch.bfloat16)
    found = CpuDecodeAttention(cache)(query, *ones(2), LayerOptions(0.25, None, softcap))
    assert found[0].isnan().all() and (found[1] == 1).all()
