"""The kernel exists only on CUDA. On a CPU, what it is given is checked against its documented meaning."""

import inspect

import pytest
import torch
from hypothesis import given, settings

from litpost.models import LanguageModel, flash_attention, tree_attention
from tests.models.test_language_model import assert_matches_plain, forests, model_and_runner, random_rows
from tests.tiny import tiny_model

SIGNATURE = inspect.signature(flash_attention.varlen_attn)


def varlen_by_definition(*args, aligned="end", **kwargs):
    call = SIGNATURE.bind(*args, **kwargs).arguments
    query_counts, key_counts = call["cu_seq_q"].diff().tolist(), call["cu_seq_k"].diff().tolist()
    assert call["cu_seq_q"].dtype == torch.int32
    assert (call["max_q"], call["max_k"]) == (max(query_counts), max(key_counts))
    left, right = call["window_size"]
    outputs = []
    for parts in zip(
        call["query"].split(query_counts),
        call["key"].split(key_counts),
        call["value"].split(key_counts),
        strict=True,
    ):
        queries, keys = len(parts[0]), len(parts[1])
        behind = (
            torch.arange(queries)[:, None] + (keys - queries if aligned == "end" else 0) - torch.arange(keys)
        )
        allowed = (behind >= -right) & (behind <= (keys if left == -1 else left))
        heads_first = [part.transpose(0, 1) for part in parts]
        output = torch.nn.functional.scaled_dot_product_attention(
            *heads_first, allowed, scale=call["scale"], enable_gqa=True
        )
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "gpt2"])
@settings(max_examples=15)
@given(rows=forests())
def test_runs_describe_the_tree(architecture, rows):
    model, runner = model_and_runner(architecture)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flash_attention, "varlen_attn", varlen_by_definition)
        patch.setattr(tree_attention, "flash_attention_works", lambda *_: True)
        assert_matches_plain(model, runner, rows)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_many_short_branches_of_a_long_prefix_are_recomputed_correctly(checkpointing, monkeypatch):
    model = tiny_model()
    runner = LanguageModel(model, torch.float32, checkpointing)
    monkeypatch.setattr(flash_attention, "varlen_attn", varlen_by_definition)
    monkeypatch.setattr(tree_attention, "flash_attention_works", lambda *_: True)
    assert_matches_plain(model, runner, random_rows([3] * 8, shared=60))


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, torch.enable_grad])
def test_the_check_accepts_a_right_kernel(mode, monkeypatch):
    monkeypatch.setattr(flash_attention, "varlen_attn", varlen_by_definition)
    with mode():
        assert flash_attention._passes_check.__wrapped__(torch.device("cpu"), torch.bfloat16, 4, 2, 16)


def test_the_check_refuses_a_kernel_that_aligns_otherwise(monkeypatch):
    monkeypatch.setattr(
        flash_attention, "varlen_attn", lambda *a, **k: varlen_by_definition(*a, aligned="start", **k)
    )
    with pytest.warns(UserWarning, match="FlashAttention cannot be used"):
        assert not flash_attention._passes_check.__wrapped__(torch.device("cpu"), torch.bfloat16, 4, 2, 16)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("window", [None, 3])
def test_the_real_kernel_matches_dense_attention(window):
    flash_attention.compare_with_dense(torch.device("cuda"), torch.bfloat16, (8, 2, 64), window)
