"""Callbacks that belong to one stage of a curriculum."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar

from litpost.errors import require

_TO_ALL = ("setup", "teardown", "on_fit_start", "on_fit_end", "on_train_start", "on_exception")
_OURS = ("on_stage_start", "on_episodes", "on_stage_epoch_end", "on_stage_end")


class StageCallbacks(Callback):
    """Every stage's hear of the run's start and end. Only the current stage's hear the rest."""

    def __init__(self, by_stage: list[list[Callback]]) -> None:
        self.by_stage = by_stage
        self.all = list(dict.fromkeys(each for stage in by_stage for each in stage))
        for each in self.all:
            is_refused = isinstance(each, Checkpoint | ProgressBar) or getattr(each, "needs_whole_run", False)
            require(
                not is_refused, f"{type(each).__name__} cannot apply to one stage. Give it to the trainer."
            )

    def state_dict(self) -> dict[str, Any]:
        return {key: each.state_dict() for key, each in self._by_key().items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for key, each in self._by_key().items():
            if state_dict.get(key):
                each.load_state_dict(state_dict[key])

    def _by_key(self) -> dict[str, Callback]:
        return {
            f"{index} {each.state_key}": each for index, stage in enumerate(self.by_stage) for each in stage
        }


def _forwarding(hook: str) -> Callable[..., None]:
    def forward(
        self: StageCallbacks, trainer: Trainer, module: Any, *arguments: Any, **keywords: Any
    ) -> None:
        for each in self.all if hook in _TO_ALL else self.by_stage[module.place.stage]:
            vars(each).update(log=module.log, log_dict=module.log_dict)
            if listener := getattr(each, hook, None):
                listener(trainer, module, *arguments, **keywords)

    return forward


for _hook in {*_TO_ALL, *_OURS, *(name for name in vars(Callback) if name.startswith("on_"))}:
    setattr(StageCallbacks, _hook, _forwarding(_hook))
