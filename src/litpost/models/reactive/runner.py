"""From token ids to what losses and samplers need of a reactive model."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from litpost.data import Pack
from litpost.data.sequences import Ids
from litpost.hardware import to_device
from litpost.models.head import TokenScores, VocabularyHead
from litpost.models.reactive.model import ReactiveModel


@dataclass(frozen=True)
class ReactiveRunner:
    """Runs the model in `dtype`. The memory stays fp32."""

    model: ReactiveModel
    dtype: torch.dtype = torch.float32
    activation_checkpointing: bool = False

    def running(self) -> AbstractContextManager[Any]:
        is_half = self.dtype != torch.float32
        return torch.autocast(
            self.model.device.type, self.dtype if is_half else None, is_half, cache_enabled=False
        )

    def call(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        with self.running():
            if self.activation_checkpointing and torch.is_grad_enabled():
                return checkpoint(function, *arguments, use_reentrant=False)
            return function(*arguments)

    def padded(self, rows: Sequence[Ids]) -> tuple[Tensor, Tensor]:
        """The ids, and where they are real."""
        lengths = np.array([len(row) for row in rows])
        allowed = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(allowed.shape, np.int64)
        ids[allowed] = np.concatenate(rows)
        return to_device(ids, self.model.device), to_device(allowed, self.model.device)

    def write(self, interactions: Sequence[Ids], memory: Tensor) -> Tensor:
        ids, allowed = self.padded(interactions)
        return self.call(self.model.write, ids, memory, allowed)

    def replay(
        self, conversations: Sequence[Sequence[Ids]], memory: Tensor, detach: bool = False
    ) -> list[Tensor]:
        """The memory at the start, and after each turn. That of a conversation which has ended stays.

        With `detach`, a gradient reaches only the last write.
        """
        memories = [memory]
        for turn in range(max(map(len, conversations))):
            rows = [row for row, each in enumerate(conversations) if turn < len(each)]
            places = to_device(rows, memory.device)
            before = memory.detach() if detach and turn else memory
            written = self.write([conversations[row][turn] for row in rows], before[places])
            memories.append(memory := memory.index_copy(0, places, written))
        return memories

    def answers(
        self,
        pack: Pack,
        memory: Tensor,
        temperature: float = 1.0,
        with_entropy: bool = False,
        allowed: Tensor | None = None,
    ) -> TokenScores:
        """Of the pack's trained tokens. `memory` has a row for each of its sequences."""
        decoder = self.model.decoder
        ids, _ = self.padded([each.ids[: max(len(each.inputs), 1)] for each in pack.sequences])
        states = self.call(lambda memory: decoder(ids, decoder.blocks.recall(memory, allowed)), memory)
        return self._scores(decoder.head, self._at_targets(states, pack, -1), pack, temperature, with_entropy)

    def encode(self, rows: Sequence[Ids], memory: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The encoder's states, and where they are real."""
        ids, allowed = self.padded(rows)
        memory = self.model.new_memory(len(rows)) if memory is None else memory
        return self.call(partial(self.model.encode, ids, allowed), memory), allowed

    def guesses(self, pack: Pack, encoded: Tensor) -> TokenScores:
        """The encoder's, of the pack's trained tokens, from its states at those very places."""
        with self.running():
            states = self.model.encoder.transform(self._at_targets(encoded[:, -1], pack, 0))
        return self._scores(self.model.encoder.head, states, pack, 1.0, False)

    def _at_targets(self, states: Tensor, pack: Pack, shift: int) -> Tensor:
        places = [
            row * states.shape[1] + each.target_positions + shift for row, each in enumerate(pack.sequences)
        ]
        return states.flatten(0, 1).index_select(0, pack.tensor(np.concatenate(places)))

    def _scores(
        self, head: Any, states: Tensor, pack: Pack, temperature: float, with_entropy: bool
    ) -> TokenScores:
        cast = _CastLinear(
            head.weight.to(self.dtype), None if head.bias is None else head.bias.to(self.dtype)
        )
        with torch.autocast(states.device.type, enabled=False):
            return VocabularyHead(cast).scores(states, pack.targets, temperature, with_entropy)  # type: ignore[arg-type]


@dataclass(frozen=True)
class _CastLinear:
    weight: Tensor
    bias: Tensor | None
