import copy

import pytest
import torch
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated

from litpost.models.norms import fuse_norms


def results(norm, inputs, upstream):
    inputs = inputs.detach().requires_grad_()
    output = norm(inputs)
    trained = [each for each in (inputs, norm.weight) if each.requires_grad]
    return [output, *torch.autograd.grad(output, trained, upstream)]


@pytest.mark.parametrize("is_trained", [True, False])
@pytest.mark.parametrize("shape", [(1, 300, 96), (1, 7, 3, 16)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 6e-3)])
def test_a_fused_norm_gives_the_models_own_values_and_gradients(dtype, tolerance, shape, is_trained):
    torch.manual_seed(0)
    norm = LlamaRMSNorm(shape[-1], 0.01).requires_grad_(is_trained)
    norm.weight.data = (torch.randn(shape[-1]) + 1).to(dtype)
    # With means far from 0, where layer norm differs most, and one huge channel, as real models have.
    inputs, upstream = ((torch.randn(shape) + 1).to(dtype).transpose(0, 1) for _ in range(2))
    inputs[::2, ..., 0] *= 300
    expected = results(copy.deepcopy(norm).float(), inputs.float(), upstream.float())
    fuse_norms(norm)
    assert "forward" in vars(norm)
    for found, exact in zip(results(norm, inputs, upstream), expected, strict=True):
        assert found.dtype == dtype
        assert (found - exact).norm() <= tolerance * exact.norm()


@pytest.mark.parametrize("kind", [CohereLayerNorm, Gemma2RMSNorm, Qwen3NextRMSNormGated])
def test_other_norms_are_left_alone(kind):
    fuse_norms(norm := kind(8))
    assert "forward" not in vars(norm)
