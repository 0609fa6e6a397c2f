"""Proximal policy optimisation (arXiv:1707.06347)."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from litpost.algorithms.optimization import WeightGroup
from litpost.algorithms.policy_gradient import Experience, PolicyGradientModule, joined
from litpost.algorithms.trainer_settings import total_steps
from litpost.data import Batch, Pack, Prompt, Update
from litpost.errors import require, require_between, require_instance
from litpost.graders import Grader
from litpost.graders.interface import GraderFunction
from litpost.models import Backbone
from litpost.models.critic import build_critic
from litpost.models.loading import ModelSource, hub_options
from litpost.models.scalars import scalars
from litpost.objectives import ClippedSurrogate, PolicyLoss, Schedule, Term, Unit
from litpost.objectives.schedules import require_span
from litpost.objectives.values import clipped_value_loss, explained_variance, generalised_advantages, whitened


class PPO(PolicyGradientModule):
    """Samples one reply to each prompt, and credits each token by a critic's estimate of the reward.

    Args:
        actor: The model to train: a Hub name, a folder, or a loaded Transformers model.
        graders: Functions with the signature of TRL's reward functions, or `Grader` objects.
        critic: A reward model or a language model to start the critic from. Defaults to a copy of the actor.
        shared_critic: Have only a value head on the actor, which saves the critic's memory and time.
        lr: The actor's peak learning rate.
        kl_beta: Each token's reward is lowered by this times its log-ratio to the reference.
        policy_loss: Defaults to `ClippedSurrogate`, with a clip range of 0.1.
        gamma: The discount from one token to the next.
        gae_lambda: How far advantages rest on later rewards (1) and not on the critic (0).
        critic_lambda: The same for the critic's targets. At 1 they are the rewards to come.
        whiten_advantages: Give each step's advantages a mean of 0 and a variance of 1.
        entropy_bonus: The weight of the policy's entropy, which is taken from the loss.
        value_weight: The weight of the value loss.
        value_clip: How far a value may move from the rollout's before its gradient stops.
        critic_lr: Defaults to `lr`.
        critic_schedule: Defaults to `schedule`, over the whole run.
        critic_max_grad_norm: Defaults to the actor's. The two are clipped apart. 0 switches it off.
        critic_warmup: Only the critic trains for this fraction of the run or, from 1, this many steps.
    """

    def __init__(
        self,
        actor: ModelSource,
        graders: list[Grader | GraderFunction] | None = None,
        critic: ModelSource | None = None,
        shared_critic: bool = False,
        lr: float = 7.5e-7,
        kl_beta: float = 0.1,
        policy_loss: PolicyLoss | None = None,
        gamma: float = 1.0,
        gae_lambda: float = 0.95,
        critic_lambda: float = 1.0,
        whiten_advantages: bool = True,
        entropy_bonus: float = 0.0,
        value_weight: float = 0.1,
        value_clip: float | None = 0.2,
        critic_lr: float | None = None,
        critic_schedule: Schedule | None = None,
        critic_max_grad_norm: float | None = None,
        critic_warmup: float = 0.25,
        **kwargs: Any,
    ) -> None:
        require(critic is None or not shared_critic, "critic cannot apply with shared_critic.")
        require_between(0, 1, gamma=gamma, gae_lambda=gae_lambda, critic_lambda=critic_lambda)
        require_between(
            0, math.inf, entropy_bonus=entropy_bonus, value_weight=value_weight, critic_lr=critic_lr or 0
        )
        require_between(0, math.inf, critic_max_grad_norm=critic_max_grad_norm or 0)
        require_instance(Schedule, critic_schedule=critic_schedule)
        require(value_clip is None or value_clip > 0, "value_clip must be above 0. null switches it off.")
        require_span("critic_warmup", critic_warmup)
        policy_loss = policy_loss or ClippedSurrogate(0.1)
        super().__init__(actor, graders, lr=lr, kl_beta=kl_beta, policy_loss=policy_loss, **kwargs)
        with hub_options(self.trust_remote_code):
            self.critic, self.value_head = build_critic(critic, shared_critic, self.actor, self.tokenizer)
        self.gamma, self.gae_lambda, self.critic_lambda = gamma, gae_lambda, critic_lambda
        self.whiten_advantages = whiten_advantages
        self.entropy_bonus = entropy_bonus
        self.value_weight, self.value_clip = value_weight, value_clip
        self.critic_lr = lr if critic_lr is None else critic_lr
        self.critic_schedule = critic_schedule or self.schedule
        self.critic_max_grad_norm = critic_max_grad_norm
        self.critic_warmup = critic_warmup

    def plan(self, batch: Batch[Prompt]) -> list[Update[Experience]]:
        return self.plan_with_critic(self.rollout(batch, 1), batch.index, self._read, self._credit)

    def loss(self, pack: Pack[Experience]) -> list[Term]:
        states = None if self.is_waiting(self.groups[0]) else self.policy.states(pack)
        losses, clipped = clipped_value_loss(
            self._values(pack, states), joined(pack, "values"), joined(pack, "returns"), self.value_clip
        )
        self.record("value_loss", losses)
        self.record("value_clipped", clipped)
        terms = [Term(self.value_weight * losses.sum(), Unit.TOKENS)]
        if states is None:
            return terms
        scores = self.policy.score_states(
            states, pack.targets, self.rules.temperature, self.entropy_bonus > 0
        )
        if scores.entropy is not None:
            self.record("entropy", scores.entropy)
            terms.append(Term(-self.entropy_bonus * scores.entropy.sum(), Unit.TOKENS))
        return [*terms, self.policy_term(self.actions(pack, scores.log_probs))]

    def weight_groups(self) -> list[WeightGroup]:
        [actor] = super().weight_groups()
        parts = [self.value_head] if self.critic is None else [self.critic, self.value_head]
        critic = WeightGroup(
            "critic_", parts, self.critic_lr, self.critic_schedule, self.critic_max_grad_norm
        )
        return [replace(actor, modules=[self.actor], delay=self.critic_warmup), critic]

    def on_train_start(self) -> None:
        steps = total_steps(self.trainer)
        if self.groups[0].first_step(steps) >= steps:
            rank_zero_warn("critic_warmup covers the whole run, so the actor will not change.")

    def backbones(self) -> list[Backbone]:
        return super().backbones() + ([] if self.critic is None else [self.runner(self.critic, Backbone)])

    def _read(self, pack: Pack[Experience], is_off_policy: bool) -> dict[str, Tensor]:
        read, states, temperature = {}, None, self.rules.temperature
        if self.kl_beta or (is_off_policy and not self.is_waiting(self.groups[0])):
            states = self.policy.states(pack)
            read["old_log_probs"] = self.policy.score_states(states, pack.targets, temperature).log_probs
        if self.kl_beta:
            read["reference_log_probs"] = self.reference_policy.log_probs(pack, temperature)
        return read | {"values": self._values(pack, states)}

    def _values(self, pack: Pack[Experience], actor_states: Tensor | None) -> Tensor:
        """The value of the state before each sampled token."""
        if self.critic is not None:
            return scalars(self.value_head, self.runner(self.critic, Backbone).states(pack))
        require(
            not self.policy.route.own_head,
            "shared_critic cannot apply: the actor has a head of its own kind.",
        )
        if actor_states is None:
            with torch.no_grad():
                actor_states = self.policy.states(pack)
        return scalars(self.value_head, actor_states)

    def _credit(self, experiences: list[Experience]) -> None:
        """Advantages and returns, from the whole step's experiences, which every rank holds."""
        lengths = [each.length for each in experiences]
        rewards = -torch.from_numpy(
            np.concatenate([self.kl_penalties(each) for each in experiences])
        ).double()
        turn_ends = np.cumsum([length for each in experiences for length in each.turn_lengths]) - 1
        rewards[turn_ends] += rewards.new_tensor([paid for each in experiences for paid in each.turn_rewards])
        values = torch.from_numpy(np.concatenate([each.per_token["values"] for each in experiences])).double()
        advantages = generalised_advantages(rewards, values, lengths, self.gamma, self.gae_lambda)
        returns = values + generalised_advantages(rewards, values, lengths, self.gamma, self.critic_lambda)
        self.record("value", values)
        self.record("return", returns)
        self.record("explained_variance", explained_variance(values, returns))
        advantages = whitened(advantages) if self.whiten_advantages else advantages
        for name, per_token in (("advantages", advantages), ("returns", returns)):
            for each, part in zip(experiences, per_token.float().split(lengths), strict=True):
                each.per_token[name] = part.numpy()
