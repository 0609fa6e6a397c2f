"""One short LightningModule for each algorithm, on a base that owns the step."""

from litpost.algorithms.base import PostTrainingModule
from litpost.algorithms.dpo import DPO
from litpost.algorithms.env_grpo import EnvGRPO
from litpost.algorithms.grpo import GRPO, GSPO
from litpost.algorithms.kto import KTO
from litpost.algorithms.memory import (
    MRL,
    Autoregressive,
    JointLM,
    MaskedLM,
    MemoryAware,
    MemoryPretraining,
    Stage,
)
from litpost.algorithms.online import OnlineModule
from litpost.algorithms.ppo import PPO
from litpost.algorithms.reward_modeling import RewardModeling
from litpost.algorithms.sft import SFT

__all__ = [
    "DPO",
    "GRPO",
    "GSPO",
    "KTO",
    "MRL",
    "PPO",
    "SFT",
    "Autoregressive",
    "EnvGRPO",
    "JointLM",
    "MaskedLM",
    "MemoryAware",
    "MemoryPretraining",
    "OnlineModule",
    "PostTrainingModule",
    "RewardModeling",
    "Stage",
]
