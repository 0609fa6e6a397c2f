"""Several sources' examples as one sequence."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from litpost.errors import require
from litpost.seeding import Purpose, derive_seed, generator

MOST_REPEATS = 1000


class Mixture(Sequence[Any]):
    """With weights, each part has that share of an epoch, which is just long enough to hold every row."""

    def __init__(self, parts: Sequence[Sequence[Any]], weights: Sequence[float] | None) -> None:
        self.parts, counts = parts, [len(each) for each in parts]
        if weights:
            scale = max(count / weight for count, weight in zip(counts, weights, strict=True))
            counts = [round(scale * weight) for weight in weights]
            repeats = max(count / len(part) for count, part in zip(counts, parts, strict=True))
            require(
                repeats <= MOST_REPEATS,
                f"These weights would repeat a source {repeats:,.0f} times in an epoch.",
            )
        self._starts = [0, *accumulate(counts)]
        # The rows that come once more than the rest are a random choice.
        self._orders = [
            generator(derive_seed(Purpose.MIXTURE, index)).permutation(len(part))
            if count % len(part)
            else range(len(part))
            for index, (count, part) in enumerate(zip(counts, parts, strict=True))
        ]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(places := range(len(self))[index], range):
            return [self[each] for each in places]
        part = bisect_right(self._starts, places) - 1
        return self.parts[part][self._orders[part][(places - self._starts[part]) % len(self.parts[part])]]
