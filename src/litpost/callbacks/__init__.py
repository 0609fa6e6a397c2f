"""Lightning callbacks that work with every algorithm."""

from litpost.callbacks.progress import StepProgress

__all__ = ["StepProgress"]
