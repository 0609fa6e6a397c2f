"""Losses, advantages and schedules: plain functions and small objects that know nothing of Lightning."""

from litpost.objectives.advantages import Advantages, GroupRelative, LeaveOneOut
from litpost.objectives.averaging import Averaging, CompletionMean, FixedLengthMean, TokenMean
from litpost.objectives.overlong import Overlong
from litpost.objectives.policy import (
    CISPO,
    Actions,
    ClippedSurrogate,
    PolicyLoss,
    SequenceSurrogate,
    kl_estimate,
)
from litpost.objectives.preferences import (
    IPO,
    ORPO,
    APODown,
    APOZero,
    Hinge,
    PreferenceLoss,
    Replies,
    Robust,
    Sigmoid,
    SimPO,
)
from litpost.objectives.schedules import Constant, Cosine, InverseSqrt, Linear, Schedule, StableDecay
from litpost.objectives.terms import Term, Unit

__all__ = [
    "CISPO",
    "IPO",
    "ORPO",
    "APODown",
    "APOZero",
    "Actions",
    "Advantages",
    "Averaging",
    "ClippedSurrogate",
    "CompletionMean",
    "Constant",
    "Cosine",
    "FixedLengthMean",
    "GroupRelative",
    "Hinge",
    "InverseSqrt",
    "LeaveOneOut",
    "Linear",
    "Overlong",
    "PolicyLoss",
    "PreferenceLoss",
    "Replies",
    "Robust",
    "Schedule",
    "SequenceSurrogate",
    "Sigmoid",
    "SimPO",
    "StableDecay",
    "Term",
    "TokenMean",
    "Unit",
    "kl_estimate",
]
