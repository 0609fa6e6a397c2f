"""How litpost's attention gets into an unmodified Transformers model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

_IMPLEMENTATION = "litpost"


@dataclass(frozen=True)
class LayerOptions:
    """What one layer asks of attention."""

    scale: float
    window: int | None = None
    softcap: float | None = None


class Attention(Protocol):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        """Called once for each layer, in order. Tensors are [tokens, heads, head size], as is the result."""


# From the ids and positions of a flat list of tokens to their final hidden states.
Forward = Callable[[Tensor, Tensor, Attention], Tensor]


def use_custom_attention(model: PreTrainedModel) -> None:
    """From here on, `model` runs only through `backbone_output`."""
    AttentionInterface.register(_IMPLEMENTATION, _attend)
    AttentionMaskInterface.register(_IMPLEMENTATION, _describe_mask)
    model.set_attn_implementation(_IMPLEMENTATION)


def run_backbone(model: PreTrainedModel, ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
    """The final hidden states of a flat list of tokens. Only `attention` knows how they relate."""
    return backbone_output(model, ids, positions, attention).last_hidden_state[0]


def backbone_output(
    model: PreTrainedModel, ids: Tensor, positions: Tensor, attention: Attention, **options: bool
) -> Any:
    return model.base_model(
        input_ids=ids[None],
        position_ids=positions[None],
        # Without a mask, Transformers waits on the device to search the positions for boundaries.
        attention_mask=torch.ones_like(ids[None], dtype=torch.bool),
        use_cache=False,
        return_dict=True,
        litpost_attention=attention,
        **options,
    )


def attention_scores(queries: Tensor, keys: Tensor) -> Tensor:
    """Batched products in fp32. Some models' keys have large biases, beside which bf16 loses the signal."""
    if keys.dtype == torch.float32 or not keys.is_cuda:
        return torch.bmm(queries.float(), keys.float().mT)
    return torch.bmm(queries, keys.mT, out_dtype=torch.float32)


def attention_weights(scores: Tensor, mask: Tensor, options: LayerOptions, dtype: torch.dtype) -> Tensor:
    """Softmax weights from scores and an additive mask. Under a soft cap, `scores` becomes the tanh."""
    scale = options.scale
    if options.softcap:
        scores, scale = scores.mul_(scale / options.softcap).tanh_(), options.softcap
    return torch.add(mask, scores, alpha=scale).softmax(-1).to(dtype)


def additive_mask(allowed: Tensor) -> Tensor:
    return torch.where(allowed, 0.0, -torch.inf)


@dataclass(frozen=True)
class _Mask:
    """Takes a mask's place, so that each layer reports the window that its own mask would have had."""

    window: int | None

    def __getitem__(self, _: Any) -> "_Mask":
        return self


def _describe_mask(local_size: int | None = None, **_: Any) -> _Mask:
    return _Mask(local_size)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Mask,
    *,
    litpost_attention: Attention,
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    for name in ("s_aux", "position_bias", "alibi"):
        if others.get(name) is not None:
            raise NotImplementedError(f"its attention takes {name}")
    options = LayerOptions(scaling or query.shape[-1] ** -0.5, attention_mask.window, softcap)
    query, key, value = (tensor.squeeze(0).transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    return litpost_attention(query, key, value, options)[None], None
