"""Lightning callbacks that work with every algorithm."""

from litpost.callbacks.checkpoint import RunCheckpoint
from litpost.callbacks.export import ExportModel
from litpost.callbacks.progress import StepProgress

__all__ = ["ExportModel", "RunCheckpoint", "StepProgress"]
