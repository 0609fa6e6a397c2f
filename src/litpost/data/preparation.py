"""Tokenises every row before training, and accounts for each one that is not used whole."""

from collections.abc import Callable
from dataclasses import dataclass

from lightning.pytorch.utilities import rank_zero_warn

from litpost.data.examples import Example
from litpost.data.rows import Row
from litpost.data.sources import Source
from litpost.errors import RowError, UsageError, require


@dataclass
class _Tally:
    """Rows with one kind of problem: how many, and the first of them."""

    source: Source
    count: int = 0
    first: str = ""

    def add(self, number: int, problem: object) -> None:
        self.count += 1
        self.first = self.first or f"{self.source.name}, {self.source.record_name} {number}: {problem}"

    def report(self, total: int, outcome: str) -> str:
        return f"{self.first.removesuffix('.')}. {self.count} of {total} rows {outcome}"


def prepare(
    source: Source, encode: Callable[[Row], Example], max_length: int | None, bad_rows: str, long_rows: str
) -> list[Example]:
    examples = []
    bad, long, emptied = _Tally(source), _Tally(source), _Tally(source)
    total = longest = 0
    for number, record in source.records():
        total += 1
        try:
            example = encode(source.parse(record))
        except RowError as error:
            bad.add(number, error)
            continue
        longest = max(longest, example.length)
        if max_length is None or example.length <= max_length:
            examples.append(example)
            continue
        long.add(number, f"it has {example.length} tokens, over the limit of {max_length}")
        if long_rows == "truncate":
            if (start := example.truncated(max_length)) is None:
                emptied.add(number, f"its first {max_length} tokens hold nothing to train on")
            else:
                examples.append(start)

    require(total, f"There are no rows in {source.name}.")
    if bad.count == total:
        raise UsageError(bad.report(total, "cannot be used."))
    if bad.count and bad_rows == "error":
        raise UsageError(bad.report(total, "cannot be used. Fix them, or set bad_rows: skip."))
    if long.count and long_rows == "error":
        advice = (
            "Set long_rows: skip or (unless rows are prompts or are scored) truncate, "
            "or raise max_length if the model's context allows."
        )
        raise UsageError(long.report(total, f"are too long; the longest has {longest}. {advice}"))
    if not examples:
        raise UsageError((emptied if emptied.count else long).report(total, "are like it, and none is left."))
    cut = "were truncated." if long_rows == "truncate" else "were skipped as too long."
    for tally, outcome in (
        (bad, "were skipped as unusable."),
        (long, cut),
        (emptied, "were skipped for that."),
    ):
        if tally.count:
            rank_zero_warn(tally.report(total, outcome))
    return examples
