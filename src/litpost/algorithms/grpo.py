"""Group relative policy optimisation (arXiv:2402.03300), and its variants."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from litpost.algorithms.policy_gradient import Experience, PolicyGradientModule, joined
from litpost.data import Batch, Pack, Prompt, Update
from litpost.errors import require, require_count, require_instance
from litpost.graders import Grader
from litpost.graders.interface import GraderFunction
from litpost.models.loading import ModelSource
from litpost.objectives import Advantages, GroupRelative, SequenceSurrogate, Term, kl_estimate
from litpost.objectives.advantages import flat_groups
from litpost.rollout import Trajectory

Group = list[Trajectory]


class GRPO(PolicyGradientModule):
    """Samples a group of replies to each prompt and moves towards those that beat their group.

    Args:
        actor: The model to train: a Hub name, a folder, or a loaded Transformers model.
        graders: Functions with the signature of TRL's reward functions, or `Grader` objects.
        group_size: Completions for each prompt.
        advantages: Defaults to `GroupRelative`.
        kl_in_reward: Take the KL penalty from each completion's reward, as RLOO does, and not in the loss.
        resampling_rounds: The most extra batches to sample in a step, to replace groups whose rewards tie.
    """

    def __init__(
        self,
        actor: ModelSource,
        graders: list[Grader | GraderFunction] | None = None,
        group_size: int = 8,
        advantages: Advantages | None = None,
        kl_in_reward: bool = False,
        resampling_rounds: int = 0,
        **kwargs: Any,
    ) -> None:
        require(group_size >= 2, f"group_size must be at least 2 to compare completions; got {group_size}.")
        require_count("group_size", group_size)
        require_instance(Advantages, advantages=advantages)
        if resampling_rounds:
            require_count("resampling_rounds", resampling_rounds)
        super().__init__(actor, graders, **kwargs)
        require(self.kl_beta or not kl_in_reward, "kl_in_reward cannot apply while kl_beta is 0.")
        self.group_size = group_size
        self.advantages = advantages or GroupRelative()
        self.kl_in_reward = kl_in_reward
        self.resampling_rounds = resampling_rounds

    def plan(self, batch: Batch[Prompt]) -> list[Update[Experience]]:
        experiences = self.experiences([each for group in self._groups(batch) for each in group])
        self.compare(experiences)
        passes = self.plan_passes(
            experiences,
            batch.index,
            lambda each: self.kl_beta > 0 or bool(each.per_token["advantages"].any()),
        )
        self.measure(passes[0], self._read)
        if self.kl_in_reward:
            for each in experiences:
                each.reward -= float(self.kl_penalties(each).sum())
            self.compare(experiences)
        return [update for updates in passes for update in updates]

    def loss(self, pack: Pack[Experience]) -> list[Term]:
        actions = self.actions(pack, self.policy.log_probs(pack, self.rules.temperature))
        if self.kl_in_reward or not self.kl_beta:
            return [self.policy_term(actions)]
        kl = kl_estimate(actions.log_probs, actions.old_log_probs, joined(pack, "reference_log_probs"))
        self.record("kl", kl)
        return [self.policy_term(actions, self.kl_beta * kl)]

    def _groups(self, batch: Batch[Prompt]) -> list[Group]:
        """One for each row. Flat ones give way, in order, to groups from other rows that are not."""
        groups, flat = self._sample(batch, 0)
        rounds = 0
        while flat and rounds < self.resampling_rounds:
            rounds += 1
            spare, also_flat = self._sample(batch.redrawn(rounds), rounds)
            for group in (group for row, group in enumerate(spare) if row not in also_flat):
                if flat:
                    groups[flat.pop(0)] = group
        if self.resampling_rounds:
            self.record("resampling_rounds", rounds)
            self.record("flat_groups_kept", len(flat) / len(groups))
        return groups

    def _sample(self, batch: Batch[Prompt], round_: int) -> tuple[list[Group], list[int]]:
        """Each row's group, and the rows whose group is flat."""
        trajectories, size = self.rollout(batch, self.group_size, round_), self.group_size
        is_flat = flat_groups(self._by_group([each.reward for each in trajectories]))
        self.record("flat_groups", is_flat)
        groups = [trajectories[start : start + size] for start in range(0, len(trajectories), size)]
        return groups, is_flat.nonzero()[:, 0].tolist()

    def compare(self, experiences: list[Experience]) -> None:
        """Gives each its advantages."""
        advantages = self.advantages(self._by_group([each.reward for each in experiences]))
        for each, advantage in zip(experiences, advantages.flatten().tolist(), strict=True):
            each.per_token["advantages"] = np.full(each.length, advantage, dtype=np.float32)

    def _by_group(self, rewards: list[float]) -> Tensor:
        return torch.tensor(rewards, dtype=torch.float64).view(-1, self.group_size)

    def _read(self, pack: Pack[Experience], is_off_policy: bool) -> dict[str, Tensor]:
        read = {}
        if is_off_policy or self.kl_in_reward:
            read["old_log_probs"] = self.policy.log_probs(pack, self.rules.temperature)
        if self.kl_beta:
            read["reference_log_probs"] = self.reference_policy.log_probs(pack, self.rules.temperature)
        return read


class GSPO(GRPO):
    """GRPO with one ratio for each completion, and each completion counting alike (arXiv:2507.18071).

    Args:
        actor: The model to train: a Hub name, a folder, or a loaded Transformers model.
        graders: Functions with the signature of TRL's reward functions, or `Grader` objects.
        policy_loss: Defaults to a clip range of 0.01.
    """

    def __init__(
        self,
        actor: ModelSource,
        graders: list[Grader | GraderFunction] | None = None,
        policy_loss: SequenceSurrogate | None = None,
        **kwargs: Any,
    ) -> None:
        require(
            policy_loss is None or isinstance(policy_loss, SequenceSurrogate),
            "GSPO's policy_loss must be a SequenceSurrogate. For another, use GRPO.",
        )
        super().__init__(actor, graders, policy_loss=policy_loss or SequenceSurrogate(), **kwargs)
