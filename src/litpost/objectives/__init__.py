"""Losses, advantages and schedules: plain functions and small objects that know nothing of Lightning."""

from litpost.objectives.advantages import Advantages, GroupRelative
from litpost.objectives.policy import ClippedSurrogate, PolicyLoss, kl_estimate
from litpost.objectives.schedules import Constant, Cosine, InverseSqrt, Linear, Schedule, StableDecay
from litpost.objectives.terms import Term, Unit

__all__ = [
    "Advantages",
    "ClippedSurrogate",
    "Constant",
    "Cosine",
    "GroupRelative",
    "InverseSqrt",
    "Linear",
    "PolicyLoss",
    "Schedule",
    "StableDecay",
    "Term",
    "Unit",
    "kl_estimate",
]
