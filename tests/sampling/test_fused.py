import pytest
import torch

from litpost.data import TokenSequence
from litpost.models.roles import load_trainable
from litpost.sampling import SamplingRules, prepacking
from litpost.sampling.fused import FusedBackbone
from tests.sampling.test_sampler import requests, sampler
from tests.support import plain_log_probs
from tests.tiny import tiny_model

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
SLIDING = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}


def with_uneven_norms(model):
    for name, weight in model.named_parameters():
        if "norm" in name or "lora_B" in name:
            weight.data += torch.randn_like(weight) * 0.2
    return model


def is_fused_and_right(model):
    engine = sampler(model)
    with engine.prepared(1) as prepared:
        is_fused = isinstance(prepared, FusedBackbone)
    for request, completion in zip(requests(), engine.sample(requests(), SamplingRules(12)), strict=True):
        expected = plain_log_probs(model, TokenSequence.of_completion(request.prompt, completion.ids))
        torch.testing.assert_close(torch.tensor(completion.log_probs), expected, atol=1e-4, rtol=0)
    return is_fused


@pytest.mark.parametrize("can_prepack", [True, False])
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "rms_norm_eps": 0.01}),
        ("llama", {"rope_parameters": YARN}),
        ("mistral", {}),
        ("qwen2", SLIDING),
        ("qwen3", SLIDING | {"rms_norm_eps": 0.01}),
    ],
)
def test_fused_layers_compute_what_the_models_own_do(architecture, settings, can_prepack, monkeypatch):
    if not can_prepack:  # As on a GPU, or on Arm.
        monkeypatch.setattr(prepacking, "_can_prepack", lambda _: False)
    assert is_fused_and_right(with_uneven_norms(tiny_model(architecture, **settings)))


@pytest.mark.parametrize("use_dora", [False, True])
def test_only_a_merged_adapter_is_fused(use_dora):
    model = load_trainable(tiny_model(), "actor", {"use_dora": use_dora}, classifier=False)
    assert is_fused_and_right(with_uneven_norms(model)) != use_dora


def test_layers_that_differ_run_as_they_are():
    hooked = tiny_model()
    hooked.model.layers[1].mlp.register_forward_hook(lambda _, __, output: 2 * output)
    for model in (hooked, tiny_model(hidden_act="gelu"), tiny_model("granite", residual_multiplier=0.5)):
        assert not is_fused_and_right(model)


def test_a_patched_class_runs_as_it_is(monkeypatch):
    model = tiny_model()
    monkeypatch.setattr(type(model.model.layers[0].mlp), "forward", lambda _, hidden: hidden)
    assert not is_fused_and_right(model)
