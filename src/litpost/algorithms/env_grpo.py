"""GRPO for agents, which take turns with an environment."""

from typing import Any

import numpy as np

from litpost.algorithms.grpo import GRPO
from litpost.algorithms.policy_gradient import Experience
from litpost.environments.factory import EnvironmentSource
from litpost.errors import require
from litpost.models.loading import ModelSource
from litpost.objectives.advantages import rewards_to_come


class EnvGRPO(GRPO):
    """Plays a group of episodes for each row, and trains on the tokens that the model sampled.

    Args:
        actor: The model to train: a Hub name, a folder, or a loaded Transformers model.
        environment: It is copied, or called, for each episode.
        per_turn: Credit each turn with the rewards from it on, and not with the whole episode's.
    """

    def __init__(
        self, actor: ModelSource, environment: EnvironmentSource, per_turn: bool = False, **kwargs: Any
    ) -> None:
        require(environment is not None, "EnvGRPO needs an environment. Without one, use GRPO.")
        super().__init__(actor, environment=environment, **kwargs)
        self.per_turn = per_turn

    def compare(self, experiences: list[Experience]) -> None:
        if not self.per_turn:
            super().compare(experiences)
            return
        to_come = rewards_to_come([each.turn_rewards for each in experiences], self.group_size)
        advantages = self.advantages(to_come.flatten(0, 1)).view(len(to_come), -1).T
        for each, per_turn in zip(experiences, advantages.float().numpy(), strict=True):
            each.per_token["advantages"] = np.repeat(per_turn[: len(each.turn_lengths)], each.turn_lengths)
