"""Memory reinforcement learning: PPO in which an action is a whole answer."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from litpost.algorithms.memory.collecting import CollectingModule
from litpost.algorithms.memory.episodes import MemoryEpisode, starting_memory
from litpost.algorithms.memory.stage import Stage, group_prefix
from litpost.algorithms.optimization import WeightGroup
from litpost.algorithms.policy_gradient import Experience
from litpost.data import Batch, Pack, Update
from litpost.errors import require, require_between
from litpost.models.loading import ModelSource
from litpost.models.reactive import ReactiveCritic, ReactiveRunner
from litpost.objectives import Constant, Schedule, Term, Unit
from litpost.objectives.terms import spread
from litpost.objectives.values import explained_variance, generalised_advantages, whitened


class MRL(CollectingModule):
    """Plays a batch of conversations, then replays them whole, so that gradients reach every write.

    Args:
        actor: A reactive model: a folder, a Hub name, or a loaded one.
        critic: The `critic` folder of an earlier stage. Defaults to a copy of the actor's encoder.
        memory_aware_critic: Let a new critic read the actor's memory.
        lr: The peak rate of all but the memory.
        memory_lr: That of memory attention and cross-attention. Defaults to `lr`.
        critic_lr: That of the critic.
        schedule: How the rates change within each stage. Defaults to not at all.
        passes: How many times each episode is trained on.
        gamma: The discount from one interaction to the next.
        gae_lambda: How far advantages rest on later rewards (1) and not on the critic (0).
        entropy_bonus: The weight of the policy's entropy, which is taken from the loss.
    """

    def __init__(
        self,
        actor: ModelSource,
        critic: str | None = None,
        memory_aware_critic: bool = False,
        lr: float = 3e-4,
        memory_lr: float | None = None,
        critic_lr: float = 1e-4,
        schedule: Schedule | None = None,
        passes: int = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        entropy_bonus: float = 0.01,
        **kwargs: Any,
    ) -> None:
        require_between(0, 1, gamma=gamma, gae_lambda=gae_lambda)
        require_between(
            0, math.inf, memory_lr=memory_lr or 0, critic_lr=critic_lr, entropy_bonus=entropy_bonus
        )
        require(not (critic and memory_aware_critic), "memory_aware_critic cannot apply to a given critic.")
        super().__init__(actor, lr=lr, schedule=schedule or Constant(), passes=passes, **kwargs)
        self.critic = ReactiveCritic.for_actor(
            self.actor.decoder, self.actor.encoder, critic, memory_aware_critic
        )
        self.memory_lr, self.critic_lr = memory_lr, critic_lr
        self.gamma, self.gae_lambda, self.entropy_bonus = gamma, gae_lambda, entropy_bonus

    @property
    def step_passes(self) -> int:
        return self.stage.passes or self.passes

    def plan(self, batch: Batch) -> list[Update[Experience]]:
        self.episodes = self.collect()
        trajectories = [each.whole() for each in self.episodes]
        return self.plan_with_critic(trajectories, self.global_step, self._read, self._credit)

    def loss(self, pack: Pack[Experience]) -> list[Term]:
        memory = self._replayed(self.reactive, pack)
        scores = self.reactive.answers(pack, memory, self.rules.temperature, with_entropy=True)
        assert scores.entropy is not None
        returns = pack.tensor(np.concatenate([_by_turn(each, "returns") for each in pack.items]))
        errors = (self._values(pack, memory) - returns).square()
        self.record("value_loss", errors)
        self.record("entropy", scores.entropy)
        return [
            self.policy_term(self.actions(pack, scores.log_probs)),
            Term(-self.entropy_bonus * scores.entropy.sum(), Unit.TOKENS),
            Term(errors.sum(), Unit.SEQUENCES),
        ]

    def weight_groups(self) -> list[WeightGroup]:
        groups = [
            WeightGroup(group_prefix(part), modules, self.lr, Constant(), is_decayed=True)
            for part, modules in self.actor.parts().items()
        ]
        return [*groups, WeightGroup("critic_", [self.critic], self.critic_lr, Constant(), is_decayed=True)]

    def peak_rates(self, stage: Stage) -> dict[str, float]:
        def first(*rates: float | None) -> float:
            return next(each for each in rates if each is not None)

        lr = first(stage.lr, self.lr)
        memory_lr = first(stage.memory_lr, self.memory_lr, lr)
        return {
            "": lr,
            "memory_": memory_lr,
            "cross_attention_": memory_lr,
            "critic_": first(stage.critic_lr, self.critic_lr),
        }

    def save_stage(self, folder: Path) -> None:
        self.export(folder)
        self.ranks.on_first(lambda: self.critic.save_pretrained(folder / "critic"))

    def _episodes_of(self, pack: Pack[Experience]) -> list[MemoryEpisode]:
        return [self.episodes[item.index] for item in pack.items]

    def _replayed(self, runner: ReactiveRunner, pack: Pack[Experience]) -> Tensor:
        """The memory that each of the pack's answers was given from."""
        episodes = self._episodes_of(pack)
        _, *memories = runner.replay([each.written for each in episodes], starting_memory(runner, episodes))
        return torch.stack(memories, 1).flatten(0, 1)

    def _values(self, pack: Pack[Experience], memory: Tensor) -> Tensor:
        """The critic sees the interaction before, and the new query."""
        states = [
            np.concatenate([before, each.row.query(turn)])
            for each in self._episodes_of(pack)
            for turn, before in enumerate(each.written, 1)
        ]
        return self.reactive.call(self.critic, *self.reactive.padded(states), memory.detach())

    def _read(self, pack: Pack[Experience], is_off_policy: bool) -> dict[str, Tensor]:
        memory, temperature = self._replayed(self.reactive, pack), self.rules.temperature
        read = {"values": spread(self._values(pack, memory), [each.target_count for each in pack.sequences])}
        read["old_log_probs"] = self.reactive.answers(pack, memory, temperature).log_probs
        if self.reference is not None:
            reference = replace(self.reactive, model=self.reference.to(memory))
            read["reference_log_probs"] = reference.answers(
                pack, self._replayed(reference, pack), temperature
            ).log_probs
        return read

    def _credit(self, experiences: list[Experience]) -> None:
        """Advantages and returns, from the whole step's episodes, which every rank holds."""
        paid = [
            each.turn_rewards - np.add.reduceat(self.kl_penalties(each), _starts(each))
            for each in experiences
        ]
        rewards, counts = torch.from_numpy(np.concatenate(paid)), [len(each) for each in paid]
        values = torch.from_numpy(np.concatenate([_by_turn(each, "values") for each in experiences])).double()
        advantages = generalised_advantages(rewards, values, counts, self.gamma, self.gae_lambda)
        returns = advantages + values
        self.record("value", values)
        self.record("return", returns)
        self.record("explained_variance", explained_variance(values, returns))
        for name, by_turn in (("advantages", whitened(advantages)), ("returns", returns)):
            for each, part in zip(experiences, by_turn.float().split(counts), strict=True):
                each.per_token[name] = part.numpy().repeat(each.turn_lengths)


def _starts(experience: Experience) -> np.ndarray:
    return np.cumsum([0, *experience.turn_lengths[:-1]])


def _by_turn(experience: Experience, name: str) -> np.ndarray:
    return experience.per_token[name][_starts(experience)]
