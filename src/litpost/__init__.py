"""Post-training for language models as PyTorch Lightning modules."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from litpost.algorithms import (
        DPO,
        GRPO,
        GSPO,
        KTO,
        MRL,
        PPO,
        SFT,
        Autoregressive,
        EnvGRPO,
        JointLM,
        MaskedLM,
        MemoryAware,
        MemoryPretraining,
        RewardModeling,
        Stage,
    )
    from litpost.data import ChatData
    from litpost.errors import RunStopped, UsageError
    from litpost.evaluation import Evaluator
    from litpost.models.reactive import ReactiveModel
    from litpost.report import history, plot_reward
    from litpost.sampling.reactive import ReactiveChat

__all__ = [
    "DPO",
    "GRPO",
    "GSPO",
    "KTO",
    "MRL",
    "PPO",
    "SFT",
    "Autoregressive",
    "ChatData",
    "EnvGRPO",
    "Evaluator",
    "JointLM",
    "MaskedLM",
    "MemoryAware",
    "MemoryPretraining",
    "ReactiveChat",
    "ReactiveModel",
    "RewardModeling",
    "RunStopped",
    "Stage",
    "UsageError",
    "history",
    "plot_reward",
]

# Resolved on first use, so that `litpost --help` does not wait for torch.
_HOMES = dict.fromkeys(__all__, "algorithms") | {
    "ChatData": "data",
    "Evaluator": "evaluation",
    "ReactiveChat": "sampling.reactive",
    "ReactiveModel": "models.reactive",
    "RunStopped": "errors",
    "UsageError": "errors",
    "history": "report",
    "plot_reward": "report",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'litpost' has no attribute {name!r}")
    return getattr(import_module(f"litpost.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
