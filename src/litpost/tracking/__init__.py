"""Loggers that live in the run folder, and tables and figures for any of Lightning's."""

from litpost.tracking.loggers import CSV, MLflow, TensorBoard, WandB
from litpost.tracking.media import log_figure, log_table

__all__ = ["CSV", "MLflow", "TensorBoard", "WandB", "log_figure", "log_table"]
