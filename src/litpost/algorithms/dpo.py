"""Direct preference optimisation (arXiv:2305.18290), and its variants."""

import math
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor

from litpost.algorithms.base import PostTrainingModule
from litpost.algorithms.reference_cache import ReferenceCache
from litpost.algorithms.trainer_settings import batches_of_run
from litpost.data import ChatFormat, Pack, Pair, Row
from litpost.errors import require, require_between, require_instance
from litpost.models import LanguageModel
from litpost.models.loading import ModelSource
from litpost.objectives import PreferenceLoss, Replies, Sigmoid, Term, Unit
from litpost.objectives.preferences import margins, wins
from litpost.objectives.terms import run_sums

CHOSEN_TOKENS = Unit(lambda pair: pair.chosen.target_count)


class DPO(PostTrainingModule):
    """Raises the chosen reply's probability against the rejected one's, each relative to a reference.

    Args:
        actor: The model to train: a Hub name, a folder, or a loaded Transformers model.
        beta: Scales log-ratios into rewards; the higher, the nearer the reference. 0.1, or 2 for `SimPO`.
        preference_loss: Defaults to `Sigmoid`.
        sft_weight: The weight of an added SFT loss on the chosen replies. 0, or 1 for `ORPO`.
        reference: Defaults to the starting actor.
        reference_cache: A folder. The reference's log-probabilities are computed once, before training,
            and kept there for other runs. The reference then leaves the device.
    """

    takes_ratios = True

    def __init__(
        self,
        actor: ModelSource,
        beta: float | None = None,
        preference_loss: PreferenceLoss | None = None,
        sft_weight: float | None = None,
        reference: ModelSource | None = None,
        reference_cache: str | PathLike | None = None,
        **kwargs: Any,
    ) -> None:
        require_instance(PreferenceLoss, preference_loss=preference_loss)
        loss = preference_loss or Sigmoid()
        require(beta is None or 0 < beta < math.inf, f"beta must be above 0; got {beta}.")
        require_between(0, math.inf, sft_weight=sft_weight or 0)
        for name, given in (("reference", reference), ("reference_cache", reference_cache)):
            require(
                given is None or loss.needs_reference, f"{name} cannot apply: {type(loss).__name__} has none."
            )
        super().__init__(actor, **kwargs)
        self.preference_loss = loss
        self.beta = loss.default_beta if beta is None else beta
        self.sft_weight = loss.default_sft_weight if sft_weight is None else sft_weight
        self.reference_cache = None if reference_cache is None else ReferenceCache(reference_cache)
        if loss.needs_reference:
            self.keep_reference(reference)

    def encode(self, row: Row, chat: ChatFormat) -> Pair:
        return Pair.from_row(row, chat)

    def loss(self, pack: Pack[Pair]) -> list[Term]:
        reference = self._reference_log_probs(pack)  # First, while no activations are held.
        log_probs = _reply_log_probs(self.policy, pack)
        replies = Replies(log_probs - reference, pack.tensor(_lengths(pack)))
        rewards = self.preference_loss.rewards(replies, self.beta)
        self.record("accuracy", wins(margins(rewards)))
        self.record("margin", margins(rewards))
        for side, name in enumerate(("chosen", "rejected")):
            self.record(f"{name}_reward", rewards[:, side])
            self.record(f"{name}_log_prob", log_probs[:, side])
        terms = [Term(self.preference_loss(rewards, self.beta).sum(), Unit.ITEMS)]
        if self.sft_weight:
            terms.append(Term(-self.sft_weight * log_probs[:, 0].sum(), CHOSEN_TOKENS))
        return terms

    @torch.no_grad()
    def _reference_log_probs(self, pack: Pack[Pair]) -> Tensor | float:
        if self.reference is None:
            return 0.0
        if self.reference_cache is not None:
            return self.reference_cache.lookup(pack)
        return _reply_log_probs(self.reference_policy, pack)

    def on_train_start(self) -> None:
        self._fill_cache()

    def on_validation_start(self) -> None:
        self._fill_cache()

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if self.reference_cache is not None and self.reference is not None:
            device = self.trainer.strategy.root_device
            self.reference_cache.start(self.reference, self.runners.dtype, device, self.compile_layers)

    @torch.no_grad()
    def _fill_cache(self) -> None:
        if self.reference_cache is None or self.reference_cache.is_filled:
            return
        batches = [batch.examples for batch in batches_of_run(self.trainer)]
        self.reference_cache.fill(batches, self.planner, partial(_reply_log_probs, self.reference_policy))
        self.release_reference()


def _lengths(pack: Pack[Pair]) -> np.ndarray:
    return np.array([(pair.chosen.target_count, pair.rejected.target_count) for pair in pack.items])


def _reply_log_probs(model: LanguageModel, pack: Pack[Pair]) -> Tensor:
    """[pairs, 2]. The prompt goes through the model once for both replies."""
    sums = run_sums(model.log_probs(pack), _lengths(pack).flatten().tolist()).view(-1, 2)
    # Rounding must not break a tie.
    return sums[:, :1].where(pack.tensor([[pair.is_tie] for pair in pack.items]), sums)
