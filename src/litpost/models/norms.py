"""RMS norms in few passes over memory. Transformers writes each as eight operations, most of them in fp32."""

import copy
import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm


def fuse_norms(model: nn.Module) -> None:
    """For a working copy. A norm that computes anything else, as Gemma's do, is left as it is."""
    verdicts: dict[type, bool] = {}
    for module in model.modules():
        if hasattr(module, "variance_epsilon") and "forward" not in vars(module):
            if type(module) not in verdicts:
                verdicts[type(module)] = _is_plain(module)
            if verdicts[type(module)]:
                module.forward = partial(_forward, module)


def _is_plain(norm: Any) -> bool:
    settings = {name for name in vars(norm) if not name.startswith("_")} - {"training", "variance_epsilon"}
    takes_one = len(inspect.signature(norm.forward).parameters) == 1
    if settings or not takes_one or list(norm._parameters) != ["weight"] or norm._buffers or norm._modules:
        return False
    weight, *rows = torch.randn(4, 16, generator=torch.Generator().manual_seed(0))
    probe, inputs = copy.copy(norm), torch.stack(rows)
    probe._parameters, probe.variance_epsilon = {"weight": weight}, 0.1
    return torch.allclose(probe.forward(inputs), rms_norm(inputs, (16,), weight, 0.1), atol=1e-5)


def _forward(norm: Any, inputs: Tensor) -> Tensor:
    weight = norm.weight
    if weight.dtype != inputs.dtype or weight.ndim != 1:
        return type(norm).forward(norm, inputs)
    if inputs.is_cpu and inputs.dtype in (torch.bfloat16, torch.float32):
        return _CpuNorm.apply(inputs, weight, norm.variance_epsilon)
    return rms_norm(inputs, weight.shape, weight, norm.variance_epsilon)


class _CpuNorm(torch.autograd.Function):
    """PyTorch has no kernel for this on a CPU, but layer norm's differs only by the mean."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        exact = inputs.to(torch.float32, copy=True)
        length = torch.linalg.vector_norm(exact, dim=-1, keepdim=True)
        scale = length.square_().div_(len(weight)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(inputs, weight, scale)
        return exact.mul_(scale).to(inputs.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        inputs, weight, scale = ctx.saved_tensors
        gradient, means, wanted = gradient.contiguous(), torch.zeros_like(scale), [True, False, False]
        centred, _, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, inputs, weight.shape, means, scale, weight.float(), None, wanted
        )
        centred += ((gradient * weight).sum(-1, keepdim=True) * scale / len(weight)).to(centred.dtype)
        if not ctx.needs_input_grad[1]:
            return centred, None, None
        # Not the kernel's own, which it sums in bf16.
        products = (gradient * inputs).mul_(scale.to(inputs.dtype))
        return centred, products.flatten(0, -2).sum(0), None
