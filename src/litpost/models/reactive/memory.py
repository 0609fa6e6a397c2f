"""Writing an interaction into the memory, which is [rows, layers, slots, width] and always the caller's."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import initialization as init

from litpost.models.reactive.config import ReactiveConfig, ReactivePart
from litpost.models.reactive.layers import EPSILON, Attention, Norm, Rotary, normalised

_STARTS: dict[str, Any] = {
    "standard": init.normal_,
    "normal": partial(init.normal_, std=0.02),
    "uniform": partial(init.uniform_, b=0.02),
    "ones": init.ones_,
    "zeros": init.zeros_,
}
_DECAY = 0.9


class RunningNorm(nn.Module):
    """Divides by a moving average of the RMS. That moves only in `settle`, so rows stay independent."""

    rms: Tensor

    def __init__(self, width: int, slots: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.register_buffer("rms", torch.empty(slots, 1))
        self.seen: list[Tensor] | None = None

    def start(self) -> None:
        init.ones_(self.weight)
        init.ones_(self.rms)

    def forward(self, slots: Tensor) -> Tensor:
        if self.seen is not None and torch.is_grad_enabled():
            by_slot = slots.detach().float().square().mean(-1).sqrt()
            self.seen.append(by_slot if len(self.rms) > 1 else by_slot.mean(1, keepdim=True))
        return slots / (self.rms + EPSILON) * self.weight

    def settle(self, seen: list[Tensor]) -> None:
        if seen:
            self.rms.lerp_(torch.cat(seen).mean(0)[:, None].to(self.rms), 1 - _DECAY)


class MemoryLayer(nn.Module):
    def __init__(self, config: ReactiveConfig) -> None:
        super().__init__()
        width, self.gate_kind, self.is_per_slot = config.hidden_size, config.gate, config.gate_per_slot
        self.norm = (
            RunningNorm(width, config.slots if config.memory_norm == "running_per_slot" else 1)
            if config.memory_norm.startswith("running")
            else Norm(width, centres=config.memory_norm == "layer")
        )
        self.norm_gate = nn.Parameter(torch.empty(1))
        self.slot_attention = None if config.slot_attention == "none" else Attention(config)
        self.attention = Attention(config)
        has_gate = config.gate != "none"
        self.gate = (
            nn.Parameter(torch.empty(config.slots if self.is_per_slot else 1, 1)) if has_gate else None
        )
        self.gate_input = nn.Linear(width, 1, bias=False) if has_gate and config.dynamic_gate else None

    def start(self) -> None:
        init.constant_(self.norm_gate, -2.0)
        if self.gate is not None:
            init.zeros_(self.gate)

    def forward(
        self, slots: Tensor, peers: Tensor, encoded: Tensor, rotary: Rotary, allowed: Tensor
    ) -> Tensor:
        share = self.norm_gate.sigmoid()
        queries = share * self.norm(slots) + (1 - share) * slots
        if self.slot_attention is not None:
            queries = queries + self.slot_attention(queries, self.slot_attention.context(normalised(peers)))
        update = self.attention(queries, self.attention.context(normalised(encoded), rotary, allowed))
        if self.gate is None:
            return slots + update
        gate: Tensor = self.gate
        if self.gate_input is not None:
            found = self.gate_input(slots + update)
            gate = gate + (found if self.is_per_slot else found.mean(1, keepdim=True))
        if self.gate_kind == "tanh":
            return (1 + gate.tanh()) * update + (1 - gate.tanh()) * slots
        return gate.sigmoid() * update + (1 - gate.sigmoid()) * slots


class MemoryAttention(ReactivePart):
    """Each layer's slots attend to that layer of the encoder. It also holds a new conversation's memory."""

    initial: Tensor

    def __init__(self, config: ReactiveConfig) -> None:
        super().__init__(config)
        self.layers = nn.ModuleList(MemoryLayer(config) for _ in range(config.num_hidden_layers))
        initial = torch.empty(config.num_hidden_layers, config.slots, config.hidden_size)
        if config.learn_initial_memory:
            self.initial = nn.Parameter(initial)
        else:
            self.register_buffer("initial", initial)
        self.post_init()

    def start(self) -> None:
        _STARTS[self.config.memory_init](self.initial)

    def forward(self, memory: Tensor, encoded: Tensor, allowed: Tensor) -> Tensor:
        rotary = Rotary.at(torch.arange(allowed.shape[1], device=allowed.device)[None], self.config)
        across_layers = memory.mean(1) if self.config.slot_attention == "layers" else None
        written = [
            layer(slots, slots if across_layers is None else across_layers, states, rotary, allowed)
            for layer, slots, states in zip(self.layers, memory.unbind(1), encoded.unbind(1), strict=True)
        ]
        return torch.stack(written, 1)
