"""Teaching a reactive model to write and to read its memory, from whole conversations."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from litpost.algorithms.memory.module import ReactiveModule
from litpost.data import ChatFormat, Pack, Row, TokenSequence
from litpost.data.interactions import Conversation
from litpost.errors import require, require_between, require_count
from litpost.models.loading import ModelSource
from litpost.objectives import Term, Unit


class MemoryAware(ReactiveModule):
    """Trains the whole model on each answer, given the memory of the interactions before it.

    Args:
        actor: A reactive model: a folder, a Hub name, or a loaded one.
        lr: The peak learning rate.
        interactions: Use exactly this many after each row's opening. By default, all that it has.
        detach_memory: Let an answer's gradient reach only the last write, and not the whole conversation.
    """

    encoding_options = ("interactions",)

    def __init__(
        self,
        actor: ModelSource,
        lr: float = 5e-4,
        interactions: int | None = None,
        detach_memory: bool = False,
        **kwargs: Any,
    ) -> None:
        require_count("interactions", 1 if interactions is None else interactions)
        super().__init__(actor, lr=lr, **kwargs)
        self.interactions, self.detach_memory = interactions, detach_memory

    def encode(self, row: Row, chat: ChatFormat) -> Conversation:
        return Conversation.from_row(row, self.form, self.interactions)

    def loss(self, pack: Pack[Conversation]) -> list[Term]:
        written = [[each.ids for each in item.sequences[:-1]] for item in pack.items]
        memories = self.reactive.replay(written, self.actor.new_memory(len(written)), self.detach_memory)
        turns, rows = np.array(
            [(turn, row) for row, each in enumerate(written) for turn in range(len(each) + 1)]
        ).T
        scores = self.reactive.answers(pack, torch.stack(memories)[pack.tensor(turns), pack.tensor(rows)])
        self.record_scores(scores)
        return [Term(-scores.log_probs.sum(), Unit.TOKENS)]


class MemoryPretraining(ReactiveModule):
    """Trains memory attention alone to blend each interaction's encoding into the memory.

    Args:
        actor: A reactive model: a folder, a Hub name, or a loaded one.
        lr: The peak learning rate.
        new_shares: The encoding's share of the target at each write. The last holds for all later ones.
    """

    def __init__(
        self,
        actor: ModelSource,
        lr: float = 5e-4,
        new_shares: tuple[float, ...] = (0.9, 0.5, 0.4, 0.3),
        **kwargs: Any,
    ) -> None:
        require(new_shares, "new_shares must hold at least one number.")
        for share in new_shares:
            require_between(0, 1, new_shares=share)
        super().__init__(actor, lr=lr, **kwargs)
        self.new_shares = new_shares

    def encode(self, row: Row, chat: ChatFormat) -> Conversation:
        found = Conversation.from_row(row, self.form)
        return replace(
            found, sequences=[TokenSequence.of_completion([], each.ids) for each in found.sequences]
        )

    def trained_parts(self) -> list[nn.Module]:
        return [self.actor.memory.layers]

    def loss(self, pack: Pack[Conversation]) -> list[Term]:
        live, memory, cosines = (
            list(pack.items),
            self.actor.new_memory(len(pack.items)).detach(),
            list[Tensor](),
        )
        while rows := [row for row, each in enumerate(live) if len(cosines) < len(each.sequences)]:
            live, old, turn = [live[row] for row in rows], memory[rows].detach(), len(cosines)
            with torch.no_grad():
                encoded, allowed = self.reactive.encode([each.sequences[turn].ids for each in live], old)
            memory = self.reactive.call(self.actor.memory, old, encoded, allowed)
            share = self.new_shares[min(turn, len(self.new_shares) - 1)]
            target = old.lerp(
                _as_slots(encoded, [len(each.sequences[turn].ids) for each in live], old.shape[2]), share
            )
            cosines.append(torch.cosine_similarity(memory, target, -1).mean((1, 2)))
        self.record("cosine", torch.cat(cosines))
        return [Term((1 - torch.cat(cosines)).sum(), Unit.SEQUENCES)]


def _as_slots(encoded: Tensor, lengths: list[int], slots: int) -> Tensor:
    """Each slot is the mean of its stretch of the tokens: the token itself, if there are as many."""
    pool = nn.functional.adaptive_avg_pool1d
    return torch.stack(
        [pool(row[:, :length].float().mT, slots).mT for row, length in zip(encoded, lengths, strict=True)]
    )
