"""Group relative policy optimisation (arXiv:2402.03300)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from litpost.algorithms.online import OnlineModule
from litpost.data import Batch, Pack, Prompt, TokenSequence, Update
from litpost.data.planning import minibatches
from litpost.errors import require, require_count
from litpost.graders import Grader
from litpost.graders.interface import GraderFunction
from litpost.models import LanguageModel
from litpost.models.loading import ModelSource
from litpost.objectives import (
    Advantages,
    ClippedSurrogate,
    GroupRelative,
    PolicyLoss,
    Term,
    Unit,
    kl_estimate,
)
from litpost.objectives.advantages import flat_groups
from litpost.seeding import Purpose, derive_seed


@dataclass(eq=False)
class Experience:
    """A trajectory as the loss needs it."""

    index: int
    sequences: Sequence[TokenSequence]
    advantage: float


class GRPO(OnlineModule):
    """Samples a group of replies to each prompt and moves towards those that beat their group.

    The loss is the mean over a minibatch's sampled tokens of `policy_loss + kl_beta * KL`.

    Args:
        actor: The model to train: a Hub name, a folder, or a loaded Transformers model.
        graders: Functions with the signature of TRL's reward functions, or `Grader` objects.
        group_size: Completions for each prompt.
        kl_beta: The weight of the KL penalty. At 0 there is no reference model.
        reference: The model that the KL is measured from. Defaults to the starting actor.
        minibatch_size: Completions in one optimizer update. Defaults to all of a step's.
        passes: How many times each completion is trained on.
        policy_loss: Defaults to `ClippedSurrogate`, with a clip range of 0.2.
        advantages: Defaults to `GroupRelative`.
    """

    def __init__(
        self,
        actor: ModelSource,
        graders: list[Grader | GraderFunction],
        group_size: int = 8,
        kl_beta: float = 0.0,
        reference: ModelSource | None = None,
        minibatch_size: int | None = None,
        passes: int = 1,
        policy_loss: PolicyLoss | None = None,
        advantages: Advantages | None = None,
        **kwargs: Any,
    ) -> None:
        require(group_size >= 2, f"group_size must be at least 2 to compare completions; got {group_size}.")
        require(kl_beta >= 0, f"kl_beta must not be negative; got {kl_beta}.")
        require(reference is None or kl_beta > 0, "reference cannot apply while kl_beta is 0.")
        require_count("group_size", group_size)
        require_count("passes", passes)
        if minibatch_size is not None:
            require_count("minibatch_size", minibatch_size)
        super().__init__(actor, graders, **kwargs)
        self.group_size = group_size
        self.kl_beta = kl_beta
        self.minibatch_size = minibatch_size
        self.passes = passes
        self.policy_loss = policy_loss or ClippedSurrogate()
        self.advantages = advantages or GroupRelative()
        if kl_beta:
            self.keep_reference(reference)
        self._old_log_probs: dict[int, Tensor] = {}
        self._reference_log_probs: dict[int, Tensor] = {}

    def plan(self, batch: Batch[Prompt]) -> list[Update[Experience]]:
        trajectories = self.rollout(batch, self.group_size)
        rewards = torch.tensor([each.reward for each in trajectories], dtype=torch.float64).view(
            -1, self.group_size
        )
        self.record("flat_groups", flat_groups(rewards))
        advantages = self.advantages(rewards).flatten().tolist()
        experiences = [
            Experience(index, each.sequences, advantages[index]) for index, each in enumerate(trajectories)
        ]

        planner = self.planner
        passes = [
            [
                planner.update(minibatch, needed=lambda each: each.advantage != 0 or self.kl_beta > 0)
                for minibatch in minibatches(
                    experiences, self.minibatch_size, derive_seed(Purpose.MINIBATCHES, batch.index, number)
                )
            ]
            for number in range(self.passes)
        ]
        # In a single pass, the first update runs on the policy that sampled, so it is its own old policy.
        self._old_log_probs = self._measure(self.policy, passes[0] if self.passes > 1 else passes[0][1:])
        self._reference_log_probs = self._measure(self.reference_policy, passes[0]) if self.kl_beta else {}
        return [update for updates in passes for update in updates]

    def loss(self, pack: Pack[Experience]) -> list[Term]:
        log_probs = self.policy.log_probs(pack, self.rules.temperature)
        is_on_policy = pack.items[0].index not in self._old_log_probs
        old_log_probs = log_probs.detach() if is_on_policy else _lookup(self._old_log_probs, pack)
        advantages = pack.spread([item.advantage for item in pack.items])
        losses, clipped = self.policy_loss(log_probs, old_log_probs, advantages)
        self.record("clipped", clipped)
        if self.kl_beta:
            kl = kl_estimate(log_probs, old_log_probs, _lookup(self._reference_log_probs, pack))
            self.record("kl", kl)
            losses = losses + self.kl_beta * kl
        return [Term(losses.sum(), Unit.TOKENS)]

    def _measure(self, model: LanguageModel, updates: list[Update[Experience]]) -> dict[int, Tensor]:
        """Log-probabilities by experience. The packs are those trained on, so equal weights round alike."""
        measured: dict[int, Tensor] = {}
        for pack in (pack for update in updates for pack in update.packs):
            parts = model.log_probs(pack, self.rules.temperature).split(pack.tokens_per_item)
            measured |= {item.index: part for item, part in zip(pack.items, parts, strict=True)}
        if self.passes == 1 or self.ranks.count == 1:
            return measured
        # Later passes deal experiences to other ranks.
        shares = self.ranks.gather({index: part.cpu().numpy() for index, part in measured.items()})
        return {
            index: torch.tensor(part, device=model.device)
            for share in shares
            for index, part in share.items()
        }


def _lookup(log_probs: dict[int, Tensor], pack: Pack[Experience]) -> Tensor:
    return torch.cat([log_probs[item.index] for item in pack.items])
