"""Kahneman-Tversky optimisation (arXiv:2402.01306)."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from litpost.algorithms.base import PostTrainingModule
from litpost.algorithms.trainer_settings import data_of
from litpost.data import Batch, ChatFormat, Demonstration, Feedback, Pack, Row, TokenSequence, Update
from litpost.data.planning import measured
from litpost.errors import require, require_between
from litpost.models.loading import ModelSource
from litpost.objectives import Term, Unit
from litpost.objectives.preferences import wins


@dataclass(frozen=True, eq=False)
class LabelledReply:
    sequences: list[TokenSequence]
    is_desirable: bool


class KTO(PostTrainingModule):
    """Learns from replies that are each labelled desirable or not, with no need for pairs.

    Args:
        actor: The model to train: a Hub name, a folder, or a loaded Transformers model.
        beta: Scales log-ratios into rewards. The higher, the nearer the reference the model stays.
        desirable_weight: The weight of a desirable reply's loss. Raise it if those are the fewer.
        undesirable_weight: The same for an undesirable reply.
        kl_baseline: Judge rewards against an estimate of the KL from the reference, and not against 0.
        reference: Defaults to the starting actor.
    """

    takes_ratios = True

    def __init__(
        self,
        actor: ModelSource,
        beta: float = 0.1,
        desirable_weight: float = 1.0,
        undesirable_weight: float = 1.0,
        kl_baseline: bool = True,
        reference: ModelSource | None = None,
        **kwargs: Any,
    ) -> None:
        require(0 < beta < math.inf, f"beta must be above 0; got {beta}.")
        require_between(0, math.inf, desirable_weight=desirable_weight, undesirable_weight=undesirable_weight)
        super().__init__(actor, **kwargs)
        self.beta = beta
        self.desirable_weight = desirable_weight
        self.undesirable_weight = undesirable_weight
        self.kl_baseline = kl_baseline
        self.keep_reference(reference)
        self._kl = 0.0

    def encode(self, row: Row, chat: ChatFormat) -> Feedback:
        return Feedback.from_row(row, chat)

    def items(self, batch: Batch[Feedback]) -> list[LabelledReply]:
        return [
            LabelledReply(reply.sequences, label) for row in batch.examples for reply, label in row.replies
        ]

    def plan(self, batch: Batch[Feedback]) -> list[Update[LabelledReply]]:
        if self.kl_baseline:
            with self.clock.timing("measuring"):
                self._kl = self._estimate_kl(batch.examples)
            self.record("kl", self._kl)
        return super().plan(batch)

    def loss(self, pack: Pack[LabelledReply]) -> list[Term]:
        rewards = self.beta * self._log_ratios(pack)
        # Validation has none, so that its loss does not depend on which rows share a batch.
        baseline = self.beta * self._kl if self.trainer.training else 0.0
        is_desirable = np.array([item.is_desirable for item in pack.items])
        labels = pack.tensor(is_desirable)
        gains = torch.where(labels, rewards - baseline, baseline - rewards)
        losses = (-gains).sigmoid()
        losses = torch.where(labels, self.desirable_weight * losses, self.undesirable_weight * losses)
        self.record("accuracy", wins(gains))
        self.record("desirable_reward", rewards[pack.tensor(np.flatnonzero(is_desirable))])
        self.record("undesirable_reward", rewards[pack.tensor(np.flatnonzero(~is_desirable))])
        return [Term(losses.sum(), Unit.ITEMS)]

    def setup(self, stage: str) -> None:
        super().setup(stage)
        require(
            stage != "fit" or not self.kl_baseline or data_of(self.trainer).batch_size > 1,
            "KTO's KL needs other rows' replies: raise batch_size above 1, or set kl_baseline: false.",
        )

    def _log_ratios(self, pack: Pack) -> Tensor:
        with torch.no_grad():
            reference = self.reference_policy.log_probs(pack)
        return pack.sum_per_item(self.policy.log_probs(pack) - reference)

    def _estimate_kl(self, rows: list[Feedback]) -> float:
        """The mean log-ratio of each reply after the next row's prompt, and at least 0."""
        if len(rows) < 2:
            return 0.0
        prompts = [row.replies[0][0].sequences[0] for row in [*rows[1:], rows[0]]]
        limit = self.max_row_length()
        mismatched = [
            Demonstration([_after_prompt(prompt, reply.sequences[0], limit)])
            for prompt, row in zip(prompts, rows, strict=True)
            for reply, _ in row.replies
        ]
        total = sum(
            float(each.sum()) for _, each in measured(self.planner.packs(mismatched), self._log_ratios)
        )
        return max(sum(self.ranks.gather(total)) / len(mismatched), 0.0)


def _after_prompt(prompt: TokenSequence, reply: TokenSequence, limit: int | None) -> TokenSequence:
    """What comes before the first's trained tokens, and the second from its trained tokens on."""
    end, start = prompt.target_positions[0], reply.target_positions[0]
    return TokenSequence(
        np.concatenate([prompt.ids[:end], reply.ids[start:]])[:limit],
        np.concatenate([prompt.trained[:end], reply.trained[start:]])[:limit],
    )
