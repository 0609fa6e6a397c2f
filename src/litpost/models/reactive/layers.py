"""The layers that the decoder, the encoder and the memory are made of. Tensors are [rows, places, width]."""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import initialization as init

from litpost.models.reactive.config import ReactiveConfig

EPSILON = 1e-6


class Rotary(NamedTuple):
    """Rotary positions, which only tokens have."""

    cosines: Tensor
    sines: Tensor

    @classmethod
    def at(cls, positions: Tensor, config: ReactiveConfig) -> Self:
        """`positions` is [rows or 1, places]."""
        half = config.hidden_size // config.num_attention_heads // 2
        rates = 10_000.0 ** (-torch.arange(half, device=positions.device, dtype=torch.float32) / half)
        angles = positions[:, None, :, None] * rates
        return cls(angles.cos().tile(2), torch.cat([-angles.sin(), angles.sin()], -1))

    def __call__(self, heads: Tensor) -> Tensor:
        return (heads * self.cosines + heads.roll(heads.shape[-1] // 2, -1) * self.sines).to(heads.dtype)


class Context(NamedTuple):
    """What is attended to. `allowed` is [rows, places], and None where there is no padding."""

    keys: Tensor
    values: Tensor
    allowed: Tensor | None = None


def normalised(states: Tensor) -> Tensor:
    return functional.rms_norm(states.float(), states.shape[-1:], eps=EPSILON)


class Norm(nn.Module):
    def __init__(self, width: int, centres: bool = False) -> None:
        super().__init__()
        self.weight, self.centres = nn.Parameter(torch.empty(width)), centres

    def start(self) -> None:
        init.ones_(self.weight)

    def forward(self, states: Tensor) -> Tensor:
        return normalised(states - states.mean(-1, keepdim=True) if self.centres else states) * self.weight


class Attention(nn.Module):
    def __init__(self, config: ReactiveConfig) -> None:
        super().__init__()
        width, self.heads = config.hidden_size, config.num_attention_heads
        self.query, self.output = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.key_value = nn.Linear(width, 2 * width, bias=False)

    def context(self, states: Tensor, rotary: Rotary | None = None, allowed: Tensor | None = None) -> Context:
        keys, values = self.key_value(states).unflatten(-1, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return Context(rotary(keys) if rotary else keys, values, allowed)

    def forward(
        self, states: Tensor, context: Context, rotary: Rotary | None = None, causal: bool = False
    ) -> Tensor:
        queries = self.query(states).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        mask = None if context.allowed is None else context.allowed[:, None, None]
        mixed = functional.scaled_dot_product_attention(
            rotary(queries) if rotary else queries, context.keys, context.values, mask, is_causal=causal
        )
        return self.output(mixed.transpose(1, 2).flatten(2))


class MemoryReader(nn.Module):
    """Cross-attention, in which every token sees every slot."""

    def __init__(self, config: ReactiveConfig) -> None:
        super().__init__()
        self.norm, self.attention = Norm(config.hidden_size), Attention(config)

    def context(self, slots: Tensor, allowed: Tensor | None = None) -> Context:
        return self.attention.context(normalised(slots), None, allowed)

    def forward(self, states: Tensor, slots: Context, rotary: Rotary) -> Tensor:
        return self.attention(self.norm(states), slots, rotary)


class Block(nn.Module):
    """Self-attention, a read of the memory and a gated feed-forward layer, each after a norm."""

    def __init__(self, config: ReactiveConfig, reads_memory: bool) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        self.attention_norm, self.attention = Norm(width), Attention(config)
        self.reader = MemoryReader(config) if reads_memory else None
        self.feed_norm = Norm(width)
        self.up, self.down = nn.Linear(width, 2 * inner, bias=False), nn.Linear(inner, width, bias=False)

    def forward(
        self,
        states: Tensor,
        rotary: Rotary,
        slots: Context | None,
        widen: Callable[[Context], Context | None] = lambda own: None,
    ) -> Tensor:
        """Causal, unless `widen` turns the tokens' own context into all that they may see."""
        inputs = self.attention_norm(states)
        seen = widen(own := self.attention.context(inputs, rotary))
        states = states + self.attention(inputs, seen or own, rotary, causal=seen is None)
        if self.reader is not None:
            states = states + self.reader(states, slots, rotary)
        gates, values = self.up(self.feed_norm(states)).chunk(2, -1)
        return states + self.down(functional.silu(gates) * values)
