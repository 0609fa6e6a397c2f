"""What GRPO and PPO share: rewards, minibatches and passes, and the old policy and the reference."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from litpost.algorithms.online import OnlineModule
from litpost.data import Pack, TokenSequence, Update
from litpost.data.planning import measured, minibatches
from litpost.errors import require, require_count, require_instance
from litpost.graders import Grader
from litpost.graders.interface import GraderFunction
from litpost.models.loading import ModelSource
from litpost.objectives import Actions, Averaging, ClippedSurrogate, Overlong, PolicyLoss, Term
from litpost.rollout import Trajectory
from litpost.seeding import Purpose, derive_seed


@dataclass(eq=False)
class Experience:
    """A trajectory as a loss needs it.

    Attributes:
        index: Its place in the step, the same on every rank.
        reward: With any penalty for length. NaN if it is unscored.
        per_token: Named arrays with a value for each sampled token, such as `advantages`.
    """

    index: int
    sequences: Sequence[TokenSequence]
    length: int
    reward: float
    is_trained: bool
    turn_lengths: Sequence[int]
    turn_scores: Sequence[float]
    per_token: dict[str, NDArray[np.float32]] = field(default_factory=dict)

    @property
    def turn_rewards(self) -> list[float]:
        """The environment's score for each turn. The last one also has the rest of the reward."""
        earlier = list(self.turn_scores[:-1])
        return [*earlier, self.reward - sum(earlier)]


def joined(pack: Pack[Experience], name: str) -> Tensor:
    return pack.tensor(np.concatenate([item.per_token[name] for item in pack.items]))


class PolicyGradientModule(OnlineModule):
    """Trains on a rollout in one or more passes of minibatches.

    Args:
        actor: The model to train: a Hub name, a folder, or a loaded Transformers model.
        graders: Functions with the signature of TRL's reward functions, or `Grader` objects.
        kl_beta: The weight of the KL penalty. At 0 there is no reference model.
        reference: The model that the KL is measured from. Defaults to the starting actor.
        minibatch_size: Completions in one optimizer update. Defaults to all of a step's.
        passes: How many times each completion is trained on.
        policy_loss: Each token's loss. Defaults to `ClippedSurrogate`.
        averaging: How those become one loss. Defaults to what suits `policy_loss`.
        overlong: A penalty for completions that near or reach `max_new_tokens`.
        failure_reward: Train a sample that failed with this reward, and do not leave it out.
    """

    def __init__(
        self,
        actor: ModelSource,
        graders: list[Grader | GraderFunction] | None = None,
        kl_beta: float = 0.0,
        reference: ModelSource | None = None,
        minibatch_size: int | None = None,
        passes: int = 1,
        policy_loss: PolicyLoss | None = None,
        averaging: Averaging | None = None,
        overlong: Overlong | None = None,
        failure_reward: float | None = None,
        **kwargs: Any,
    ) -> None:
        require(kl_beta >= 0, f"kl_beta must not be negative; got {kl_beta}.")
        require(reference is None or kl_beta > 0, "reference cannot apply while kl_beta is 0.")
        require_instance(PolicyLoss, policy_loss=policy_loss)
        require_instance(Averaging, averaging=averaging)
        require_instance(Overlong, overlong=overlong)
        require(math.isfinite(failure_reward or 0), f"failure_reward must be finite; got {failure_reward}.")
        require_count("passes", passes)
        if minibatch_size is not None:
            require_count("minibatch_size", minibatch_size)
        super().__init__(actor, graders, **kwargs)
        self.kl_beta = kl_beta
        self.minibatch_size = minibatch_size
        self.passes = passes
        self.failure_reward = failure_reward
        self.policy_loss = policy_loss or ClippedSurrogate()
        self.averaging = averaging or self.policy_loss.default_averaging
        self.overlong = overlong or Overlong(penalty=0.0)
        require(
            self.overlong.ramp <= self.rules.max_new_tokens,
            f"overlong's ramp of {self.overlong.ramp} tokens is longer than max_new_tokens.",
        )
        self._compared: list[tuple[Sequence[Experience], Tensor]] = []
        if kl_beta:
            self.keep_reference(reference)

    @property
    def step_passes(self) -> int:
        return self.passes

    def experiences(self, trajectories: list[Trajectory]) -> list[Experience]:
        self._compared = []
        penalties = [
            self.overlong(max(each.turn_lengths, default=0), each.finished, self.rules.max_new_tokens)
            for each in trajectories
        ]
        if self.overlong.penalty:
            self.record("overlong_penalty", penalties)
        experiences = []
        for index, each in enumerate(trajectories):
            # One that failed before the model had said anything is not the model's doing.
            is_blamed = each.error and each.turn_lengths and self.failure_reward is not None
            reward = (self.failure_reward or 0.0 if is_blamed else each.reward) - penalties[index]
            is_trained = bool(is_blamed or not each.error) and (
                each.finished or self.overlong.train_truncated
            )
            experiences.append(
                Experience(
                    index,
                    each.sequences,
                    each.sampled_tokens,
                    reward,
                    is_trained,
                    each.turn_lengths,
                    each.turn_scores,
                    {"sampler_log_probs": each.sampler_log_probs},
                )
            )
        return experiences

    def plan_passes(
        self, experiences: list[Experience], step: int, needed: Callable[[Experience], bool] | None = None
    ) -> list[list[Update[Experience]]]:
        planner, trained = self.planner, [each for each in experiences if each.is_trained]
        seeds = [derive_seed(Purpose.MINIBATCHES, step, number) for number in range(self.step_passes)]
        return [
            [planner.update(part, needed) for part in minibatches(trained, self.minibatch_size, seed)]
            for seed in seeds
        ]

    def plan_with_critic(
        self,
        trajectories: list[Trajectory],
        step: int,
        read: Callable[..., dict[str, Tensor]],
        credit: Callable[[list[Experience]], None],
    ) -> list[Update[Experience]]:
        """Updates on the scored trajectories. `credit` turns what `read` measured into advantages."""
        experiences = self.experiences(trajectories)
        experiences = [each for each in experiences if each.is_trained and not math.isnan(each.reward)]
        passes = self.plan_passes(experiences, step)
        self.measure(passes[0], read)
        if experiences:
            credit(experiences)
        return [update for updates in passes for update in updates]

    def measure(
        self,
        first_pass: list[Update[Experience]],
        read: Callable[..., dict[str, Tensor]],
    ) -> None:
        """Adds `read(pack, is_off_policy)` to `per_token`, on every rank, before any update.

        The packs are those trained on, so equal weights round alike. In a single pass, the first update
        runs on the policy that sampled, and needs no record of it.
        """

        def timed(pack: Pack[Experience], is_off_policy: bool) -> dict[str, Tensor]:
            self.current_pack = pack
            with self.clock.timing("measuring"):
                return read(pack, is_off_policy=is_off_policy)

        found = []
        for number, update in enumerate(first_pass):
            is_off_policy = number > 0 or self.step_passes > 1
            for pack, arrays in measured(update.packs, partial(timed, is_off_policy=is_off_policy)):
                for name, values in arrays.items():
                    parts = values.cpu().split(pack.tokens_per_item)
                    found += [
                        (item.index, name, part.numpy()) for item, part in zip(pack.items, parts, strict=True)
                    ]
        by_index = {item.index: item for update in first_pass for item in update.items}
        for share in self.ranks.gather(found):
            for index, name, part in share:
                by_index[index].per_token[name] = part

    def kl_penalties(self, experience: Experience) -> NDArray[np.float32]:
        """What each token's reward loses for straying from the reference."""
        if "reference_log_probs" not in experience.per_token:
            return np.zeros(experience.length, dtype=np.float32)
        log_ratios = experience.per_token["old_log_probs"] - experience.per_token["reference_log_probs"]
        self.record("kl", log_ratios)
        self.record("kl_penalty", self.kl_beta * float(log_ratios.sum()))
        return self.kl_beta * log_ratios

    def actions(self, pack: Pack[Experience], log_probs: Tensor) -> Actions:
        is_measured = "old_log_probs" in pack.items[0].per_token
        old_log_probs = joined(pack, "old_log_probs") if is_measured else log_probs.detach()
        self.record("sampler_error", (old_log_probs - joined(pack, "sampler_log_probs")).abs().exp())
        self._compared.append((pack.items, old_log_probs))
        return Actions(log_probs, old_log_probs, joined(pack, "advantages"), pack.tokens_per_item)

    def worst_disagreement(self) -> tuple[float, NDArray[np.float32], NDArray[np.float32]]:
        """Of this rank's samples in the step: the largest sampler error, and both log-probabilities there."""
        found = [(0.0, np.zeros(1, np.float32), np.zeros(1, np.float32))]
        for items, log_probs in self._compared:
            for item, own in zip(items, log_probs.cpu().split([each.length for each in items]), strict=True):
                sampled = item.per_token["sampler_log_probs"]
                found.append((float(np.exp(np.abs(own.numpy() - sampled)).mean()), sampled, own.numpy()))
        return max(found, key=lambda each: each[0])

    def policy_term(self, actions: Actions, added: Tensor | float = 0.0) -> Term:
        """The policy loss, with `added` on each token."""
        losses, clipped = self.policy_loss(actions)
        self.record("clipped", clipped)
        return self.averaging(losses + added, actions.lengths, self.rules.max_new_tokens)
