"""Lightning callbacks that work with every algorithm."""

from litpost.callbacks.checkpoint import RunCheckpoint
from litpost.callbacks.early_stopping import StopEarly
from litpost.callbacks.evaluate import Evaluate
from litpost.callbacks.export import ExportModel
from litpost.callbacks.hardware import HardwareMonitor
from litpost.callbacks.progress import StepProgress
from litpost.callbacks.rollouts import RolloutLog
from litpost.callbacks.samples import GenerateSamples
from litpost.callbacks.tokens import TokenCounter

__all__ = [
    "Evaluate",
    "ExportModel",
    "GenerateSamples",
    "HardwareMonitor",
    "RolloutLog",
    "RunCheckpoint",
    "StepProgress",
    "StopEarly",
    "TokenCounter",
]
