"""Loggers that live in the run folder, and tables and figures for any of Lightning's."""

from litpost.tracking.loggers import CSV, TensorBoard
from litpost.tracking.media import log_figure, log_table
from litpost.tracking.to_mlflow import MLflow
from litpost.tracking.to_wandb import WandB

__all__ = ["CSV", "MLflow", "TensorBoard", "WandB", "log_figure", "log_table"]
