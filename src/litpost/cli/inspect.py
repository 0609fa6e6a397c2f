"""`litpost inspect`: the rows of a config as the model will read them, with no weights loaded."""

import argparse
from array import array
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from litpost.cli.preflight import UnstartedCLI
from litpost.cli.training import plain_errors
from litpost.data import Prompt, TokenSequence
from litpost.data.preparation import Account, Outcome, Preparation
from litpost.errors import UsageError, printable, require
from litpost.models.loading import without_weights

_BINS, _LONGEST_BAR = 10, 40


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="litpost inspect",
        usage="%(prog)s --config CONFIG [--rows N] [any option of litpost fit]",
        description="Show rows with their trained tokens, their lengths, and all that would be refused.",
        allow_abbrev=False,
    )
    parser.add_argument("--rows", type=int, default=3, help="how many of each source to show (default: 3)")
    options, rest = parser.parse_known_args(arguments[1:])
    refusals: list[UsageError] = []
    with plain_errors(), without_weights():
        cli = UnstartedCLI(["fit", *rest])
        data, module = cli.built("data"), cli.built("model")
        require("train" in data.sources, "There is no train data: set data.train.")
        module.check_data(data)
        data.run_preparation = partial(
            _show, Console(highlight=False, soft_wrap=True), options.rows, refusals
        )
        data.prepare_for(module, list(data.sources))
    if refusals:
        raise UsageError(f"The run would not start. {refusals[0]}")


def _show(
    console: Console, shown: int, refusals: list[UsageError], job: Preparation
) -> tuple[Sequence[Any], str]:
    account, lengths = Account(), array("q")
    role = "validation" if job.hold_out and job.hold_out.is_held_out else job.part.role
    console.print(Text(printable(f"\n{role}: {job.part.name}. Trained tokens are between ⟦ and ⟧."), "bold"))

    def noted(outcome: Outcome) -> Outcome:
        lengths.extend([outcome.length] * bool(outcome.length))
        if outcome.problem:
            label = "Refused" if outcome.example is None else "Truncated"
            console.print(Text(printable(f"{label}: {outcome.place}: {outcome.reason}"), "red"))
        elif len(lengths) - sum(account.problems.get(each, [0])[0] for each in ("long", "emptied")) <= shown:
            console.print(Text(printable(f"\n{outcome.place}: {outcome.length} tokens"), "bold"))
            for sequence in _sequences(outcome.example):
                console.print(_rendered(sequence, job), end="\n\n")
        return outcome

    kept = sum(1 for _ in account.kept(map(noted, job.outcomes())))
    console.print(Text(f"\n{kept} of {account.total} rows can be used."))
    if lengths:
        console.print(Text("\n".join(_histogram(np.array(lengths)))))
    try:
        job.judge(account, kept)
    except UsageError as error:
        refusals.append(error)
    return range(max(kept, 1)), account.digest


def _sequences(example: Any) -> list[TokenSequence]:
    if isinstance(example, Prompt):
        return [TokenSequence.of_completion(example.ids, [])]
    if hasattr(example, "replies"):
        return [each for reply, _ in example.replies for each in reply.sequences]
    if hasattr(example, "target"):  # A rating ends in a stand-in, and trains no token.
        return [TokenSequence.of_completion(each.inputs, []) for each in example.sequences]
    return list(getattr(example, "sequences", ()))


def _rendered(sequence: TokenSequence, job: Preparation) -> Text:
    assert job.chat is not None
    text = Text()
    for is_trained, run in groupby(
        zip(sequence.ids.tolist(), sequence.trained, strict=True), key=lambda each: each[1]
    ):
        said = printable(
            job.chat.tokenizer.decode([id_ for id_, _ in run], clean_up_tokenization_spaces=False)
        )
        text.append(f"⟦{said}⟧" if is_trained else said, "bold green" if is_trained else "dim")
    return text


def _histogram(lengths: np.ndarray) -> list[str]:
    width = (np.ptp(lengths) + _BINS) // _BINS
    counts = np.bincount((lengths - lengths.min()) // width)
    lines = [f"Tokens in a row: median {np.median(lengths):.0f}, longest {lengths.max()}"]
    for index, count in enumerate(counts):
        low, bar = lengths.min() + index * width, "#" * -(-_LONGEST_BAR * count // counts.max())
        lines.append(f"{low:>7} to {low + width - 1:<7} {bar} {count}")
    return lines
