"""Graders score completions. Any function with the signature of a TRL reward function is one."""

from litpost.graders.checks import ExactMatch, NumericAnswer
from litpost.graders.formats import JSONSchema, Length, Regex
from litpost.graders.interface import Grade, Grader, GraderError, TrainerState
from litpost.graders.judges.criteria import BinaryJudge, RangeJudge, TemplatedJudge
from litpost.graders.judges.models import Endpoint, LocalModel
from litpost.graders.judges.retrieval import AnswerRelevancy, ContextRelevancy, Faithfulness
from litpost.graders.maths import MathEquivalence
from litpost.graders.panel import Combined, Panel
from litpost.graders.remote import Remote
from litpost.graders.reward_model import RewardModel
from litpost.graders.similarity import Similarity

__all__ = [
    "AnswerRelevancy",
    "BinaryJudge",
    "Combined",
    "ContextRelevancy",
    "Endpoint",
    "ExactMatch",
    "Faithfulness",
    "Grade",
    "Grader",
    "GraderError",
    "JSONSchema",
    "Length",
    "LocalModel",
    "MathEquivalence",
    "NumericAnswer",
    "Panel",
    "RangeJudge",
    "Regex",
    "Remote",
    "RewardModel",
    "Similarity",
    "TemplatedJudge",
    "TrainerState",
]
