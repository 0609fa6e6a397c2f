"""Supervised fine-tuning."""

from typing import Any

from litpost.algorithms.base import PostTrainingModule
from litpost.data import ChatFormat, Demonstration, Pack, Row
from litpost.models.loading import ModelSource
from litpost.objectives import Term, Unit


class SFT(PostTrainingModule):
    """Supervised fine-tuning: the mean negative log-probability of a batch's trained tokens.

    Args:
        actor: The model to train: a Hub name, a folder, or a loaded Transformers model.
        lr: The peak learning rate.
    """

    def __init__(self, actor: ModelSource, lr: float = 2e-5, **kwargs: Any) -> None:
        super().__init__(actor, lr=lr, **kwargs)

    def encode(self, row: Row, chat: ChatFormat) -> Demonstration:
        return Demonstration.from_row(row, chat)

    def loss(self, pack: Pack[Demonstration]) -> list[Term]:
        scores = self.policy.scores(pack)
        self.record("accuracy", scores.is_top)
        return [Term(-scores.log_probs.sum(), Unit.TOKENS)]
