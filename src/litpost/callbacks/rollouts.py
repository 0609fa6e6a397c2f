"""Keeping rollouts, and showing them in the console."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from rich.console import Console
from rich.panel import Panel
from rich.text import Text

from litpost.algorithms import OnlineModule
from litpost.callbacks.periodic import Periodic, write_trajectories
from litpost.conversations import message_text
from litpost.errors import printable, require
from litpost.rollout import Trajectory

_MOST_BARS, _LONGEST_BAR, _LONGEST_MESSAGE = 8, 20, 2000
_COLOURS = {"system": "magenta", "user": "cyan", "assistant": "green"}


class RolloutLog(Periodic):
    """Writes training's rollouts to `rollouts/train`, and each validation's to `rollouts/val`, as JSON Lines.

    Args:
        every_n_train_steps: After each multiple of this step, besides the first and the last. Defaults to 10.
        every_fraction: Or each time this fraction of the run is done.
        console: Also show the rewards, and the best, median and worst conversations.
    """

    kinds = ("train", "val")

    def __init__(
        self,
        every_n_train_steps: int | None = None,
        every_fraction: float | None = None,
        console: bool = True,
    ) -> None:
        super().__init__(
            10 if every_n_train_steps is every_fraction is None else every_n_train_steps, every_fraction
        )
        self.console = console

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        require(
            isinstance(pl_module, OnlineModule),
            f"RolloutLog cannot apply: {type(pl_module).__name__} samples nothing.",
        )

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        super().on_train_batch_end(trainer, pl_module)
        if trainer.global_step == 1:
            self.act_once(trainer, pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            write_trajectories(trainer, "val", pl_module.trajectories["val"])

    def act(self, trainer: Trainer, module: Any) -> None:
        write_trajectories(trainer, "train", module.trajectories["train"])
        if self.console and trainer.is_global_zero:
            show(module.trajectories["train"], f"Step {trainer.global_step}", Console())


def show(trajectories: Sequence[Trajectory], title: str, console: Console) -> None:
    scored = sorted(
        (each for each in trajectories if not math.isnan(each.reward)), key=lambda each: each.reward
    )
    if not (rewards := [each.reward for each in scored]):
        console.print(Text(f"\n{title}: none of {len(trajectories)} samples has a reward."))
        return
    summary = f"mean {fmean(rewards):.3g}, from {rewards[0]:.3g} to {rewards[-1]:.3g}"
    bars = _bars(rewards)
    most, width = max(bars.values()), max(map(len, bars))
    lines = [
        f"{label:>{width}} {'#' * math.ceil(_LONGEST_BAR * count / most)} {count}"
        for label, count in bars.items()
    ]
    console.print(Text("\n".join([f"\n{title}: {len(scored)} rewards, {summary}", *lines])))
    ends = {scored[0]: "Worst", scored[-1]: "Best"} if len(scored) > 1 else {}
    chosen = {scored[len(scored) // 2]: "Median"} | ends
    for each in sorted(chosen, key=scored.index, reverse=True):
        text = Text()
        for message in each.messages:
            content = message_text(message)
            text.append(
                f"\n{message['role']}: " if text else f"{message['role']}: ",
                _COLOURS.get(message["role"], "yellow"),
            )
            text.append(printable(content[:_LONGEST_MESSAGE]) + "..." * (len(content) > _LONGEST_MESSAGE))
        console.print(Panel(text, title=Text(f"{chosen[each]}: {each.reward:.3g}"), title_align="left"))


def _bars(rewards: list[float]) -> dict[str, int]:
    counts = Counter(f"{each:.3g}" for each in rewards)
    if len(counts) <= _MOST_BARS:
        return counts
    numbers, edges = np.histogram(rewards, _MOST_BARS)
    return {
        f"{low:.4g} to {high:.4g}": int(count)
        for count, low, high in zip(numbers, edges, edges[1:], strict=False)
    }
