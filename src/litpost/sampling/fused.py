"""Models of the Llama family in a third of the calls. With few rows, calls cost as much as the work."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm
from transformers import PreTrainedModel

from litpost.models.attention import Attention, LayerOptions
from litpost.sampling.prepacking import Projection

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def can_fuse(model: PreTrainedModel, source: PreTrainedModel) -> bool:
    """Whether every part of the working copy is Transformers' own. A hook or a patch would be passed over."""
    name, backbone = model.config.model_type, model.base_model
    home = f"transformers.models.{name}.modeling_{name}"
    if name not in _FAMILIES or type(backbone).__module__ != home or model.config.hidden_act != "silu":
        return False
    parts = [each for path, each in backbone.get_submodule("layers").named_modules() if path]
    homes = (home, "transformers.activations", nn.Linear.__module__)
    return all(
        type(each).forward.__module__ in homes and type(each).__module__ in homes for each in parts
    ) and not any(
        each._forward_hooks or each._forward_pre_hooks or "forward" in vars(each)
        for each in source.base_model.modules()
    )


class FusedBackbone:
    """Does what `run_backbone` does, without gradients, for as long as the weights stay as they are."""

    def __init__(self, model: PreTrainedModel, rows: int) -> None:
        self.backbone: Any = model.base_model
        layers: Any = self.backbone.layers
        self.layers = [
            _FusedLayer(layer, model.config, rows) for layer in layers[: model.config.num_hidden_layers]
        ]

    def __call__(self, ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        return self.finish(*self.start(ids, positions), attention)

    def start(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The embeddings, and RoPE's factors. Some kinds of RoPE wait for the device."""
        hidden = self.backbone.embed_tokens(ids[None])
        cos, sin = (each.transpose(0, 1) for each in self.backbone.rotary_emb(hidden, positions[None]))
        first, second = sin.chunk(2, -1)
        return hidden[0], cos, torch.cat([-first, second], -1)

    def finish(self, hidden: Tensor, cos: Tensor, signed_sin: Tensor, attention: Attention) -> Tensor:
        for layer in self.layers:
            hidden = layer(hidden, cos, signed_sin, attention)
        return self.backbone.norm(hidden)


class _FusedLayer:
    def __init__(self, layer: Any, config: Any, rows: int) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        window = getattr(config if config.model_type == "mistral" else attention, "sliding_window", None)
        self.options = LayerOptions(attention.scaling, window)
        self.head_size, self.epsilon = attention.head_dim, layer.input_layernorm.variance_epsilon
        self.heads = [config.num_attention_heads, config.num_key_value_heads]
        self.gains = layer.input_layernorm.weight.detach(), layer.post_attention_layernorm.weight.detach()
        self.qkv = Projection([attention.q_proj, attention.k_proj, attention.v_proj], rows)
        self.out, self.gate, self.up, self.down = (
            Projection([each], rows) for each in (attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj)
        )
        self.head_gains = None
        if hasattr(attention, "q_norm"):
            norms = zip((attention.q_norm, attention.k_norm), self.heads, strict=True)
            self.head_gains = torch.cat([norm.weight.expand(heads, -1) for norm, heads in norms])

    def __call__(self, hidden: Tensor, cos: Tensor, signed_sin: Tensor, attention: Attention) -> Tensor:
        tokens, width = hidden.shape
        projected = self.qkv(rms_norm(hidden, (width,), self.gains[0], self.epsilon))
        turned, value = projected.view(tokens, -1, self.head_size).tensor_split([sum(self.heads)], 1)
        if self.head_gains is not None:
            turned = rms_norm(turned, (self.head_size,), eps=self.epsilon) * self.head_gains
        turned = (turned * cos).addcmul_(turned.roll(self.head_size // 2, 2), signed_sin)
        query, key = turned.split_with_sizes(self.heads, 1)
        hidden = self.out.plus(attention(query, key, value, self.options).reshape(tokens, -1), hidden)
        normed = rms_norm(hidden, (width,), self.gains[1], self.epsilon)
        return self.down.plus(self.up.times(normed, self.gate.silu(normed)), hidden)
