"""What changes in the base step when the actor is a reactive model."""

import math
from abc import ABC
from functools import cached_property
from typing import Any

from torch import nn

from litpost.algorithms.base import PostTrainingModule
from litpost.algorithms.optimization import WeightGroup
from litpost.data import Planner
from litpost.data.interactions import InteractionFormat
from litpost.errors import require
from litpost.models import Backbone, TokenScores
from litpost.models.reactive import ReactiveModel, ReactiveRunner
from litpost.models.reactive.memory import RunningNorm
from litpost.sampling.reactive import ReactiveSampler


class ReactiveModule(PostTrainingModule, ABC):
    """Packs run as padded rows, since each interaction reads a memory of its own."""

    is_reactive = True
    actor: ReactiveModel

    @cached_property
    def form(self) -> InteractionFormat:
        return InteractionFormat(self.tokenizer)

    @property
    def reactive(self) -> ReactiveRunner:
        return ReactiveRunner(self.actor, self.runners.dtype, self.activation_checkpointing)

    @property
    def planner(self) -> Planner:
        return Planner(self.ranks, self.pack_tokens, False, self.actor.device)

    @property
    def sampler(self) -> ReactiveSampler:
        return ReactiveSampler(self.reactive, self.form, self.cache_bytes)

    def backbones(self) -> list[Backbone]:
        return []

    def trained_parts(self) -> list[nn.Module]:
        return [self.actor]

    def weight_groups(self) -> list[WeightGroup]:
        return [WeightGroup("", self.trained_parts(), self.lr, self.schedule)]

    def record_scores(self, scores: TokenScores, prefix: str = "") -> None:
        self.record(f"{prefix}perplexity", -scores.log_probs)
        self.record(f"{prefix}accuracy", scores.is_top)

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        """A perplexity is recorded as its logarithm."""
        return means | {
            name: math.exp(min(each, 700)) for name, each in means.items() if name.endswith("perplexity")
        }

    def setup(self, stage: str) -> None:
        super().setup(stage)
        require(
            not self.runners.shards, "A reactive model cannot be sharded. Use one device, or strategy: ddp."
        )

    def optimizer_step(self, *arguments: Any, **keywords: Any) -> None:
        norms = [each for each in self.actor.modules() if isinstance(each, RunningNorm)]
        for norm in norms:
            norm.seen = []
        super().optimizer_step(*arguments, **keywords)
        for norm in norms:
            seen, norm.seen = norm.seen or [], None
            if norm.weight.grad is not None:  # Or else it is frozen.
                norm.settle(
                    [each for share in self.ranks.gather([each.cpu() for each in seen]) for each in share]
                )
