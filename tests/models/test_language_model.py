from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from litpost import UsageError
from litpost.models import LanguageModel, head, tree_attention
from tests.support import assert_close_in_norm, flat, pack_of, plain_log_probs
from tests.tiny import ARCHITECTURES, PACKED, PADDED, VOCABULARY, tiny_model, with_large_biases

pytestmark = pytest.mark.filterwarnings("ignore:.*slower padded route")


@st.composite
def forests(draw):
    """Rows that each extend a prefix of an earlier one: nested branches, duplicates and separate roots."""
    rows = [[]]
    for _ in range(draw(st.integers(1, 6))):
        parent = draw(st.sampled_from(rows))
        stem = parent[: draw(st.integers(0, len(parent)))]
        rows.append(
            stem + draw(st.lists(st.integers(0, VOCABULARY - 1), min_size=max(2 - len(stem), 0), max_size=14))
        )
    masks = [draw(st.lists(st.booleans(), min_size=len(ids), max_size=len(ids))) for ids in rows[1:]]
    masks[0][-1] = True
    return list(zip(rows[1:], masks, strict=True))


def random_rows(lengths, shared=0):
    random = np.random.default_rng(0)
    prefix = random.integers(VOCABULARY, size=shared).tolist()
    rows = [prefix + random.integers(VOCABULARY, size=length).tolist() for length in lengths]
    return [(ids, [index >= shared for index in range(len(ids))]) for ids in rows]


@cache
def model_and_runner(architecture):
    model = tiny_model(architecture)
    return model, LanguageModel(model, torch.float32)


def assert_matches_plain(model, runner, rows, temperature=1.0, tolerance=1e-4):
    pack = pack_of(rows, model.device)
    found = runner.log_probs(pack, temperature)
    expected = torch.cat([plain_log_probs(model, sequence, temperature) for sequence in pack.sequences])
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=0)
    upstream = torch.linspace(0.5, 1.5, len(found), device=model.device)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = [torch.autograd.grad(each, weights, upstream) for each in (found, expected)]
    assert_close_in_norm(flat(gradients[0]), flat(gradients[1]), tolerance)
    # Each weight too, so that a small one cannot hide. The floor is for gradients that are zero in theory.
    floor = 1e-2 * flat(gradients[1]).norm()
    for ours, plain in zip(*gradients, strict=True):
        assert (ours - plain).norm() <= tolerance * max(plain.norm(), floor)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@settings(max_examples=20)
@given(rows=forests(), temperature=st.sampled_from([1.0, 0.6]), tile=st.sampled_from([3, 8, 20, 128]))
def test_random_trees_match_unpacked_transformers(architecture, rows, temperature, tile):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tree_attention, "_TILE_ON_CPU", tile)
        assert_matches_plain(*model_and_runner(architecture), rows, temperature)


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "mistral"])
def test_long_rows_whose_attention_is_recomputed_match(architecture):
    assert_matches_plain(*model_and_runner(architecture), random_rows([300, 150, 1], shared=400))


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "phi", "granite"])
@pytest.mark.parametrize("kept_bytes", [0, 40_000, 1 << 30])
def test_head_in_many_slices_matches(architecture, kept_bytes, monkeypatch):
    monkeypatch.setattr(head, "_SLICE_ON_CPU", 1)
    monkeypatch.setattr(head, "_KEPT_BYTES", kept_bytes)
    model = tiny_model(architecture, vocab_size=900)
    rows = [([3, 255, 256, 511, 512, 899, 768, 0] * 3, [True] * 24)]
    assert_matches_plain(model, LanguageModel(model, torch.float32), rows, temperature=0.7)


def test_top_tokens_are_those_of_plain_argmax():
    model, runner = model_and_runner("llama")
    ids = model.generate(torch.tensor([[5, 6, 7, 8]]), max_new_tokens=6, do_sample=False)
    is_top = runner.scores(pack_of([(ids[0].tolist(), [True] * ids.shape[1])])).is_top
    assert is_top.tolist() == (model(ids).logits[0, :-1].argmax(-1) == ids[0, 1:]).tolist()
    assert is_top.any() and not is_top.all()


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "lfm2"])
def test_editing_a_row_leaves_its_neighbours_unchanged(architecture):
    _, runner = model_and_runner(architecture)
    before = [([1, 2, 3, 4], [True] * 4), ([5, 6, 7, 8], [True] * 4), ([9, 10, 11, 12], [True] * 4)]
    after = [before[0], ([5, 99, 98, 8], [True] * 4), before[2]]
    first, second = (runner.log_probs(pack_of(rows)).view(3, 3) for rows in (before, after))
    assert torch.equal(first[[0, 2]], second[[0, 2]])
    assert not torch.allclose(first[1], second[1])


def test_a_shared_prefix_is_computed_once():
    model, seen = tiny_model(), []
    model.model.layers[0].mlp.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].shape[1]))
    runner = LanguageModel(model, torch.float32)
    runner.log_probs(pack_of(random_rows([5, 5, 5], shared=50)))
    assert seen[-1] == 50 + 3 * 4  # A row's last token predicts nothing.


@pytest.mark.parametrize("architecture", PACKED)
def test_attention_only_models_are_packed(architecture):
    assert model_and_runner(architecture)[1].packed


@pytest.mark.parametrize("architecture", PADDED)
def test_other_models_say_that_they_are_padded(architecture):
    with pytest.warns(UserWarning, match="slower padded route, because it"):
        assert not LanguageModel(tiny_model(architecture), torch.float32).packed


def test_a_model_that_mixes_tokens_outside_attention_is_found_out():
    model = tiny_model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output.cumsum(1))
    with pytest.warns(UserWarning, match="results change when rows are packed"):
        runner = LanguageModel(model, torch.float32)
    assert_matches_plain(model, runner, random_rows([4, 9], shared=3))


@pytest.mark.parametrize("lowest", [-torch.inf, torch.finfo().min])
def test_tokens_that_a_model_rules_out_are_found_out(lowest):
    def rule_out(_module, _inputs, output):
        output.logits = output.logits.index_fill(-1, torch.arange(100), lowest)

    model = tiny_model()
    model.register_forward_hook(rule_out)
    with pytest.warns(UserWarning, match="logits in a way of its own"):
        runner = LanguageModel(model, torch.float32)
    assert_matches_plain(model, runner, [([101, 150, 120, 200], [True] * 4), ([130, 140], [True] * 2)])


def test_a_cap_that_the_config_does_not_declare_is_found_out():
    def cap(_module, _inputs, output):
        output.logits = 30 * torch.tanh(output.logits / 30)

    model = tiny_model(initializer_range=0.02)
    model.register_forward_hook(cap)
    with pytest.warns(UserWarning, match="logits in a way of its own"):
        runner = LanguageModel(model, torch.float32)
    assert_matches_plain(model, runner, random_rows([4, 9], shared=3), temperature=0.8)


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2", "lfm2"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_bf16_is_as_near_to_fp32_as_autocast_is(architecture, checkpointing):
    model = tiny_model(architecture)
    pack = pack_of(random_rows([30, 60, 90], shared=20))

    def gradient(log_probs):
        return flat(torch.autograd.grad(log_probs.sum(), list(model.parameters())))

    exact = gradient(torch.cat([plain_log_probs(model, sequence) for sequence in pack.sequences]))
    with torch.autocast("cpu", torch.bfloat16):
        autocast = torch.cat([plain_log_probs(model, sequence) for sequence in pack.sequences])
    ours = gradient(LanguageModel(model, torch.bfloat16, checkpointing).log_probs(pack))
    assert ours.dtype == torch.float32
    assert (ours - exact).norm() <= 2 * (gradient(autocast) - exact).norm()


def test_large_key_biases_do_not_drown_bf16_attention():
    model, pack = with_large_biases(), pack_of(random_rows([30, 60], shared=20))
    exact = torch.cat([plain_log_probs(model, sequence) for sequence in pack.sequences])
    assert (LanguageModel(model, torch.bfloat16).log_probs(pack) - exact).abs().mean() < 0.03


def test_a_model_that_looks_ahead_is_refused():
    model = tiny_model()
    model.model.layers[0].mlp.register_forward_hook(
        lambda _, __, output: output + output.mean(1, keepdim=True)
    )
    with pytest.raises(UsageError, match="change with what follows"):
        LanguageModel(model, torch.float32)


def test_frozen_weights_get_no_gradient_and_the_rest_are_right():
    model = tiny_model("phi")
    model.lm_head.requires_grad_(False)
    model.model.embed_tokens.requires_grad_(False)
    assert_matches_plain(model, LanguageModel(model, torch.float32, True), random_rows([4, 9], shared=3))


def test_the_source_stays_an_ordinary_model():
    model, ids = tiny_model(), torch.tensor([[1, 2, 3]])
    before = model(ids).logits
    LanguageModel(model, torch.bfloat16, activation_checkpointing=True).log_probs(pack_of(random_rows([4])))
    assert model.config._attn_implementation == "eager"
    assert torch.equal(model(ids).logits, before)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_cuda_matches_unpacked_transformers(architecture):
    model, rows = tiny_model(architecture).cuda(), random_rows([300, 150, 1, 40], shared=200)
    assert_matches_plain(model, LanguageModel(model, torch.float32), rows)
    pack = pack_of(rows, model.device)
    halved, exact = (LanguageModel(model, dtype).log_probs(pack) for dtype in (torch.bfloat16, torch.float32))
    assert_close_in_norm(halved, exact, 2e-2)
    gradients = [flat(torch.autograd.grad(each.sum(), list(model.parameters()))) for each in (halved, exact)]
    assert_close_in_norm(*gradients, 0.15)
