"""Counting a run's tokens."""

from typing import Any, Literal

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_info

from litpost.algorithms import OnlineModule
from litpost.errors import require, require_choice, require_count

_KINDS = ("prompt", "generated", "trained")


class TokenCounter(Callback):
    """Logs the prompt, generated and trained tokens so far, over all ranks, and the rate of each.

    Args:
        budget: End the run with the step that brings the count to this.
        counting: Which tokens the budget is of.
    """

    needs_whole_run = True

    def __init__(
        self, budget: int | None = None, counting: Literal["prompt", "generated", "trained"] = "trained"
    ) -> None:
        require_count("budget", 1 if budget is None else budget)
        require_choice("counting", counting, _KINDS)
        self.budget, self.counting = budget, counting
        self.totals = dict.fromkeys(_KINDS, 0)

    def state_dict(self) -> dict[str, Any]:
        return dict(self.totals)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.totals = dict(state_dict)

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        require(
            self.counting != "generated" or isinstance(pl_module, OnlineModule),
            f"counting: generated cannot apply: {type(pl_module).__name__} generates nothing.",
        )
        if stage == "fit" and not trainer.global_step:
            self.totals = dict.fromkeys(_KINDS, 0)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._check_budget(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        seconds, values = pl_module.step_metrics["seconds/step"], dict[str, float]()
        for kind, count in pl_module.token_counts.items():
            self.totals[kind] += count
            values |= {f"tokens/{kind}": self.totals[kind], f"tokens/{kind}_per_second": count / seconds}
        self._check_budget(trainer)
        pl_module.log_with_step(values)

    def _check_budget(self, trainer: Trainer) -> None:
        if self.budget and self.totals[self.counting] >= self.budget and not trainer.should_stop:
            trainer.should_stop = True
            rank_zero_info(
                f"Stopping at step {trainer.global_step}: {self.budget:,} {self.counting} tokens are spent."
            )
