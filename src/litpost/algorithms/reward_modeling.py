"""Reward models, trained on comparisons (arXiv:2203.02155) or on scores."""

import math
from typing import Any

import numpy as np
from torch.nn.functional import logsigmoid

from litpost.algorithms.base import PostTrainingModule
from litpost.data import ChatData, ChatFormat, Pack, Rating, Row
from litpost.data.preferences import CANNOT_TRUNCATE_SCORED
from litpost.errors import require, require_between
from litpost.models import Backbone
from litpost.models.loading import ModelSource, backbone_of
from litpost.models.scalars import agree_on_padding, scalars
from litpost.objectives import Term, Unit
from litpost.objectives.preferences import margins, wins


class RewardModeling(PostTrainingModule):
    """Trains a sequence classifier, `module.actor`, to give a conversation one score.

    Args:
        backbone: A language model or an earlier reward model: a Hub name, a folder, or a loaded model.
        lr: The peak learning rate.
        centering: The weight of a penalty on the squared sum of a pair's scores, which keeps them around 0.
    """

    trains_classifier = True

    def __init__(
        self, backbone: ModelSource, lr: float = 1e-4, centering: float = 0.0, **kwargs: Any
    ) -> None:
        require_between(0, math.inf, centering=centering)
        super().__init__(backbone, lr=lr, **kwargs)
        self.centering = centering
        self.pad_id = agree_on_padding(self.actor, self.tokenizer)

    def encode(self, row: Row, chat: ChatFormat) -> Rating:
        return Rating.from_row(row, chat, self.pad_id)

    def encoding_key(self) -> Any:
        return (key := super().encoding_key()) and [key, self.pad_id]

    def loss(self, pack: Pack[Rating]) -> list[Term]:
        [backbone] = self.backbones()
        scores = scalars(self.actor.get_submodule("score"), backbone.states(pack))
        sizes = np.array(pack.tokens_per_item)
        starts, targets = sizes.cumsum() - sizes, np.array([item.target for item in pack.items], np.float32)
        rivals = starts + np.array([not item.is_tie for item in pack.items])  # Rounding must not break a tie.
        pairs = scores[pack.tensor(np.stack([starts, rivals], 1)[sizes == 2])]
        errors = (scores[pack.tensor(starts[sizes == 1])] - pack.tensor(targets[sizes == 1])).square()
        pair_losses = -logsigmoid(margins(pairs) - pack.tensor(targets[sizes == 2]))
        self.record("score", scores)
        if len(pairs):
            self.record("accuracy", wins(margins(pairs)))
            self.record("margin", margins(pairs))
        if len(errors):
            self.record("squared_error", errors)
        total = pair_losses.sum() + self.centering * pairs.sum(1).square().sum() + errors.sum()
        return [Term(total, Unit.ITEMS)]

    def backbones(self) -> list[Backbone]:
        return [self.runner(backbone_of(self.actor), Backbone)]

    def check_data(self, data: ChatData) -> None:
        require(data.long_rows != "truncate", CANNOT_TRUNCATE_SCORED)
