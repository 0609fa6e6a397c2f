"""Reading finished and running runs. Nothing here imports torch."""

from litpost.report.charts import plot_reward
from litpost.report.page import write_report
from litpost.report.runs import history

__all__ = ["history", "plot_reward", "write_report"]
