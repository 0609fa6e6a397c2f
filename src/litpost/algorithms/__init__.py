"""One short LightningModule for each algorithm, on a base that owns the step."""

from litpost.algorithms.base import PostTrainingModule
from litpost.algorithms.grpo import GRPO
from litpost.algorithms.online import OnlineModule
from litpost.algorithms.sft import SFT

__all__ = ["GRPO", "SFT", "OnlineModule", "PostTrainingModule"]
