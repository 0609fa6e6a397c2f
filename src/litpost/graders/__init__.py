"""Graders score completions. Any function with the signature of a TRL reward function is one."""

from litpost.graders.checks import ExactMatch, NumericAnswer
from litpost.graders.interface import Grader, GraderError, TrainerState
from litpost.graders.panel import Panel
from litpost.graders.reward_model import RewardModel

__all__ = ["ExactMatch", "Grader", "GraderError", "NumericAnswer", "Panel", "RewardModel", "TrainerState"]
