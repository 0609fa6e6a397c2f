"""Curves."""

import io
from collections.abc import Sequence
from os import PathLike

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from litpost.errors import require
from litpost.report.runs import history

# Okabe and Ito's, which stay apart for the colour-blind.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MOST_POINTS, _SMOOTHED_FROM = 400, 30


class _ShownInNotebooks(Figure):
    def _repr_png_(self) -> bytes:
        self.savefig(picture := io.BytesIO(), format="png")
        return picture.getvalue()


def plot_reward(*runs: str | PathLike) -> Figure:
    """The reward of training as a line, and that of validation as dots."""
    histories = {str(run): history(run) for run in runs}
    require(any("train/reward" in each for each in histories.values()), "None of these runs has a reward.")
    figure = _ShownInNotebooks(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    draw(axes, list(histories.values()), "train/reward", "val/reward")
    handles = [axes.plot([], color=colour(index))[0] for index in range(len(runs))]
    for text in axes.legend(handles, histories, frameon=False).get_texts():
        text.set_parse_math(False)
    axes.set(xlabel="step", ylabel="reward")
    return figure


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def draw(axes: Axes, histories: Sequence[pd.DataFrame], name: str, dotted: str | None = None) -> None:
    """A long curve is faint, under its running mean."""
    for index, frame in enumerate(histories):
        values, own = series(frame, name), colour(index)
        if len(values) >= _SMOOTHED_FROM and not name.endswith(_EXACT):
            axes.plot(_thinned(values), alpha=0.22, linewidth=0.8, color=own)
            values = values.rolling(len(values) // 15 + 1, min_periods=1, center=True).mean()
        axes.plot(
            _thinned(values),
            marker="." if len(values) < _SMOOTHED_FROM else "",
            linewidth=1.6,
            color=own,
        )
        if dotted:
            axes.plot(
                _thinned(series(frame, dotted)), "o", markerfacecolor="white", markeredgewidth=1.6, color=own
            )
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25, linewidth=0.6)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.tick_params(labelsize=9)


_EXACT = ("lr", "tokens/prompt", "tokens/generated", "tokens/trained")


def series(frame: pd.DataFrame, name: str) -> pd.Series:
    """The finite values."""
    return frame[name][np.isfinite(frame[name])] if name in frame else pd.Series(dtype=float)


def _thinned(values: pd.Series) -> pd.Series:
    """Of each stretch, the lowest and the highest, so that no spike is lost."""
    if len(values) <= _MOST_POINTS:
        return values
    stretches = values.groupby(np.arange(len(values)) * (_MOST_POINTS // 2) // len(values))
    return values.loc[sorted({*stretches.idxmin(), *stretches.idxmax()})]
