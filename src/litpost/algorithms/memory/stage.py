"""One stage of a curriculum."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from lightning.pytorch import Callback

from litpost.data.sources import Rows, Source
from litpost.errors import require, require_between, require_choice, require_count
from litpost.graders import Grader
from litpost.graders.interface import GraderFunction

PARTS = ("rest", "memory", "cross_attention")
# The parts that each phase trains, and the one that a rate beside its epoch adds.
_PHASES = (
    (["memory"], "cross_attention"),
    (["cross_attention"], "memory"),
    (["memory", "cross_attention"], "rest"),
    (list(PARTS), None),
)


def group_prefix(part: str) -> str:
    """Of the weight group that holds that part."""
    return "" if part == "rest" else f"{part}_"


class Stage:
    """Whatever it leaves unset is `MRL`'s, or the data's.

    Args:
        name: In metrics and folders. Defaults to `stage_N`.
        train: Its rows.
        validation: The rows that are played after each of its epochs.
        interactions: How many follow-ups of each row are played.
        epochs: Passes over `train`.
        strategy: Which interaction each answer should, or should not, recall.
        teacher_forcing: Write the reference answers to the memory, and not the model's own.
        unfreeze: The epoch from which everything trains; four phases' epochs, each perhaps with a rate; or a
            function from the epoch to the parts that train.
        reset_probability: The chance that an episode starts anew, and not from an earlier one's memory.
        random_resets_from: The first epoch in which that applies.
        lr: The peak rate of all but the memory.
        memory_lr: That of memory attention and cross-attention.
        critic_lr: That of the critic.
        passes: How many times each episode is trained on.
        graders: Of each answer.
        grader_weights: The reward is the sum of the scores times these.
        callbacks: Lightning callbacks that act in this stage only.
    """

    def __init__(
        self,
        name: str | None = None,
        train: Rows | None = None,
        validation: Rows | None = None,
        interactions: int = 1,
        epochs: int = 5,
        strategy: Literal["single_step", "multi_step", "long_range"] = "multi_step",
        teacher_forcing: bool = False,
        unfreeze: int | list[int | tuple[int, float]] | Callable[[int], Any] = 0,
        reset_probability: float = 1.0,
        random_resets_from: int = 0,
        lr: float | None = None,
        memory_lr: float | None = None,
        critic_lr: float | None = None,
        passes: int | None = None,
        graders: list[Grader | GraderFunction] | None = None,
        grader_weights: list[float] | None = None,
        callbacks: list[Callback] | None = None,
    ) -> None:
        require(
            name is None or re.fullmatch(r"[\w-]+", name),
            f"A stage's name may hold only letters, digits, _ and -; got {name!r}.",
        )
        for option, count in (
            ("interactions", interactions),
            ("epochs", epochs),
            ("passes", 1 if passes is None else passes),
        ):
            require_count(option, count)
        require_choice("strategy", strategy, ("single_step", "multi_step", "long_range"))
        require(strategy != "single_step" or interactions == 1, "single_step plays one interaction.")
        require(strategy != "long_range" or interactions > 1, "long_range needs at least 2 interactions.")
        require_between(0, 1, reset_probability=reset_probability)
        require_between(
            0,
            math.inf,
            lr=lr or 0,
            memory_lr=memory_lr or 0,
            critic_lr=critic_lr or 0,
            random_resets_from=random_resets_from,
        )
        require(
            reset_probability < 1 or not random_resets_from,
            "random_resets_from needs a reset_probability below 1.",
        )
        require(
            graders or grader_weights is None, "A stage's grader_weights cannot apply without its graders."
        )
        self.name, self.interactions, self.epochs, self.strategy = name, interactions, epochs, strategy
        self.teacher_forcing, self.unfreeze = teacher_forcing, unfreeze
        self.reset_probability, self.random_resets_from = reset_probability, random_resets_from
        self.lr, self.memory_lr, self.critic_lr, self.passes = lr, memory_lr, critic_lr, passes
        self.graders, self.grader_weights = graders, grader_weights
        # Under other names than the arguments', so that a resume lets files move and callbacks change.
        given = {"train": train, "validation": validation}
        self.sources = {split: Source(rows, split) for split, rows in given.items() if rows is not None}
        self.watchers = list(callbacks or ())
        require(
            random_resets_from < epochs, "random_resets_from cannot apply: the stage ends before that epoch."
        )
        for epoch in range(epochs):
            self.unfrozen(epoch)

    def unfrozen(self, epoch: int) -> dict[str, float | None]:
        """The parts that train in that epoch of the stage, each with any rate of its own."""
        if callable(self.unfreeze):
            given = self.unfreeze(epoch)
            is_parts = isinstance(given, Mapping | list | tuple | set) and set(given) <= set(PARTS)
            require(is_parts, f"unfreeze must return some of {', '.join(PARTS)}; it gave {given!r:.80}.")
            rates = dict(given) if isinstance(given, Mapping) else dict.fromkeys(given)
            require_between(
                0, math.inf, **{f"unfreeze's rate for {name}": each or 0 for name, each in rates.items()}
            )
            return rates
        phases = _phases(self.unfreeze)
        found: dict[str, float | None] = dict.fromkeys(PARTS[1:])
        for (start, rate), (parts, added) in zip(phases, _PHASES[-len(phases) :], strict=True):
            if epoch >= start:
                found = dict.fromkeys(parts) | ({added: rate} if added and rate is not None else {})
        return found


def _phases(given: Any) -> list[tuple[int, float | None]]:
    entries = given if isinstance(given, Sequence) else [given]
    phases: Any = [tuple(each) if isinstance(each, Sequence) else (each, None) for each in entries]
    epochs = [each[0] for each in phases if len(each) == 2 and type(each[0]) is int and each[0] >= 0]
    require(
        len(epochs) == len(phases) == (4 if entries is given else 1)
        and epochs == sorted(epochs)
        and phases[-1][1] is None,
        "unfreeze must be an epoch, a function, or the rising epochs of the phases update, fetch, joint "
        f"and all, of which the first three may be [epoch, rate]; got {given!r}.",
    )
    for _, rate in phases:
        require_between(0, math.inf, unfreeze=rate or 0)
    return phases
