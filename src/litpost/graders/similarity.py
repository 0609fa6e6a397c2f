"""Memory RL's reward: how like the reference, and like what should be remembered, an answer is."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from litpost.data import Row
from litpost.data.rows import Content
from litpost.errors import require, require_between, require_count
from litpost.graders.interface import Grade, Grader

_NEWEST_SHARE = 0.8


class Similarity(Grader):
    """BLEU of the tokens and cosine of their mean embeddings, in the mode that `MRL` gives each turn.

    Args:
        weights: Of BLEU and of the cosine.
        cosine_weights: Of the saved interaction and of the reference, while there is no history.
        history_weights: Of those two and of the history.
        negative_weights: Of being unlike the saved interaction, and of the reference, on a change of topic.
        bleu_with_saved: Average BLEU with that against the saved interaction, or with one minus it.
        length_weight: Adds this times the answer's length over `target_length`, up to 1.
        target_length: Defaults to the reference's.
        penalise_long: For a longer answer, use `target_length` over its length.
        scale: Multiplies the reward.
        any_sum: Let a group of weights have a sum other than 1.
    """

    def __init__(
        self,
        weights: tuple[float, float] = (0.5, 0.5),
        cosine_weights: tuple[float, float] = (0.5, 0.5),
        history_weights: tuple[float, float, float] = (0.5, 0.3, 0.2),
        negative_weights: tuple[float, float] = (0.5, 0.5),
        bleu_with_saved: bool = False,
        length_weight: float = 0.0,
        target_length: int | None = None,
        penalise_long: bool = False,
        scale: float = 1.0,
        any_sum: bool = False,
    ) -> None:
        self.weights, self.cosine_weights = weights, cosine_weights
        self.history_weights, self.negative_weights = history_weights, negative_weights
        for name, given in vars(self).items():
            count = 2 + (name == "history_weights")
            require(len(given) == count, f"{name} must hold {count} numbers; got {given}.")
            require(
                any_sum or math.isclose(sum(given), 1),
                f"{name} must sum to 1, or set any_sum: true; got {given}.",
            )
        require_between(0, math.inf, length_weight=length_weight, scale=scale)
        require_count("target_length", 1 if target_length is None else target_length)
        require(
            length_weight or not (target_length or penalise_long),
            "target_length and penalise_long need a length_weight.",
        )
        self.bleu_with_saved, self.scale, self.any_sum = bleu_with_saved, scale, any_sum
        self.length_weight, self.target_length, self.penalise_long = (
            length_weight,
            target_length,
            penalise_long,
        )
        self._embedding: nn.Embedding | None = None
        self._markers: frozenset[int] = frozenset()

    def read_with(self, embedding: nn.Embedding, markers: frozenset[int]) -> None:
        self._embedding, self._markers = embedding, markers

    def check(self, row: Row) -> None:
        require(
            self._embedding and "saved_ids" in row,
            "Similarity works only as one of MRL's own graders, in its own episodes.",
        )

    def __call__(self, completions: Sequence[Content], **columns: Any) -> list[Grade]:
        names = ("completion_ids", "reference_ids", "saved_ids", "history_ids", "mode")
        return [self._grade(*each) for each in zip(*(columns[name] for name in names), strict=True)]

    def _grade(
        self, said: list[int], reference: list[int], saved: list[int], history: list[list[int]], mode: str
    ) -> Grade:
        said, reference, saved, *history = (
            [id_ for id_ in ids if id_ not in self._markers] for ids in (said, reference, saved, *history)
        )
        overlap = bleu(said, reference)
        if self.bleu_with_saved:
            overlap = (overlap + (1 - bleu(said, saved) if mode == "negative" else bleu(said, saved))) / 2
        cosine = self._cosine(said, reference, saved, history, mode)
        ratio = len(said) / max(self.target_length or len(reference), 1)
        length = ratio if ratio <= 1 else 1 / ratio if self.penalise_long else 1
        total = self.weights[0] * overlap + self.weights[1] * cosine + self.length_weight * length
        parts = {"bleu": Grade(overlap), "cosine": Grade(cosine)}
        return Grade(
            self.scale * total,
            f"In {mode} mode, BLEU is {overlap:.3f} and the cosine {cosine:.3f}.",
            parts=parts,
        )

    def _cosine(
        self, said: list[int], reference: list[int], saved: list[int], history: list[list[int]], mode: str
    ) -> float:
        own = self._mean(said)

        def likeness(other: Tensor) -> float:
            return (1 + float(torch.cosine_similarity(own, other, 0))) / 2

        like_saved, like_reference = likeness(self._mean(saved)), likeness(self._mean(reference))
        if mode == "negative":
            return _weighted(self.negative_weights, 1 - like_saved, like_reference)
        if not history:
            return _weighted(self.cosine_weights, like_saved, like_reference)
        running, *later = map(self._mean, history)
        for each in later:
            running = running.lerp(each, _NEWEST_SHARE)
        like_history = 1 - likeness(running) if mode == "long_range" else likeness(running)
        return _weighted(self.history_weights, like_saved, like_reference, like_history)

    def _mean(self, ids: list[int]) -> Tensor:
        assert self._embedding is not None
        return self._embedding.weight.detach()[ids].float().sum(0) / max(len(ids), 1)


def _weighted(weights: Sequence[float], *values: float) -> float:
    return sum(weight * value for weight, value in zip(weights, values, strict=True))


def bleu(said: Sequence[int], reference: Sequence[int]) -> float:
    """Of single tokens and pairs. The pairs' counts have 1 added, so a right one-token answer gets 1."""
    if not said:
        return 0.0
    singles = (Counter(said) & Counter(reference)).total() / len(said)
    pairs = ((Counter(pairwise(said)) & Counter(pairwise(reference))).total() + 1) / len(said)
    return math.sqrt(singles * pairs) * math.exp(min(1 - len(reference) / len(said), 0))
