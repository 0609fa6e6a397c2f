"""Says once, and plainly, when a run cannot learn."""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from numpy.typing import NDArray

from litpost.errors import printable
from litpost.tracking.media import log_figure

WINDOW = 20
NEARLY_ALL, HIGH_KL = 0.95, 0.5
HIGH_SAMPLER_ERROR, HARMFUL_SAMPLER_ERROR = 1.05, 1.1
_STEPS_BETWEEN_PLOTS = 50


class Diagnosis(Callback):
    """Every rank sees the same metrics, and so comes to the same view."""

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._recent: deque[dict[str, float]] = deque(maxlen=WINDOW)
        self._said: set[str] = set()
        self._next_plot, self._first_kl = 0, math.nan

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        metrics = pl_module.step_metrics
        if "reward" not in metrics:
            return
        self._recent.append(metrics)
        if math.isnan(self._first_kl):
            self._first_kl = metrics.get("kl", math.nan)
        found = dict(problems(self._recent, self._first_kl)) if len(self._recent) == WINDOW else {}
        if metrics.get("sampler_error", 1) > HIGH_SAMPLER_ERROR and trainer.global_step >= self._next_plot:
            self._next_plot = trainer.global_step + _STEPS_BETWEEN_PLOTS
            _, sampler, trained = max(
                pl_module.ranks.gather(pl_module.worst_disagreement()), key=lambda each: each[0]
            )
            if trainer.is_global_zero and trainer.loggers:
                log_figure(trainer, "train/worst_sampler_error", disagreement_figure(sampler, trained))
        # In bf16, a step of a few short samples can pass the plot's threshold by chance.
        errors = [step["sampler_error"] for step in self._recent if step.get("sampler_error", 0) > 0]
        if (error := fmean(errors or [1])) > HARMFUL_SAMPLER_ERROR:
            found["sampler"] = (
                f"The sampler's probabilities differ from the trainer's by a factor of {error:.3g}, so the "
                "samples are not quite the policy's. See the figure train/worst_sampler_error, or try "
                "precision: 32-true."
            )
        for name in sorted(found.keys() - self._said):
            self._said.add(name)
            rank_zero_warn(printable(found[name]))


def problems(steps: Sequence[Mapping[str, float]], first_kl: float) -> Iterator[tuple[str, str]]:
    """A name and a message for each, from the metrics of the latest steps."""

    def series(name: str) -> list[float]:
        return [value for step in steps if not math.isnan(value := step.get(name, math.nan))]

    lately = f"In the last {len(steps)} steps"
    if (flat := fmean(series("flat_groups") or [0])) >= NEARLY_ALL:
        message = (
            f"{lately}, {flat:.0%} of groups had equal rewards, which teach nothing. The mean reward was "
            f"{fmean(series('reward') or [math.nan]):.3g}. Unless that is success, start from SFT, use "
            "easier rows or partial credit, or raise group_size."
        )
        yield "flat", message
    if (cut := fmean(series("truncated") or [0])) >= NEARLY_ALL:
        yield (
            "cut",
            f"{lately}, {cut:.0%} of completions were cut off. Raise max_new_tokens, or check stop_ids.",
        )
    for name in (each.removeprefix("reward_min/") for each in steps[-1] if each.startswith("reward_min/")):
        scores = {*series(f"reward_min/{name}"), *series(f"reward_max/{name}")}
        # An environment need not score, if graders do.
        is_idle = name == "environment" and any(each.startswith("unscored/") for each in steps[-1])
        if len(scores) == 1 and not is_idle:
            yield (
                f"grader {name}",
                f"{lately}, {name} gave every sample {scores.pop():g}, which teaches nothing.",
            )
    if (kl := fmean(series("kl")[-len(steps) // 4 :] or [0])) > max(HIGH_KL, 3 * first_kl):
        yield "kl", f"The KL has risen from {first_kl:.2g} to {kl:.2g} a token. Lower lr, or raise kl_beta."


def disagreement_figure(sampler: NDArray[np.float32], trainer: NDArray[np.float32]) -> Any:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5), layout="constrained")
    above, below = figure.subplots(2, sharex=True)
    above.plot(sampler, ".-", label="sampler")
    above.plot(trainer, ".--", label="trainer")
    gaps, shares = np.abs(trainer - sampler), np.abs(np.expm1(trainer - sampler))
    below.plot(gaps, color="grey")
    below.plot(
        gaps.argmax(),
        gaps.max(),
        "o",
        color="red",
        markersize=10,
        label=f"largest difference: {gaps.max():.3g}",
    )
    below.plot(
        shares.argmax(),
        gaps[shares.argmax()],
        "o",
        color="blue",
        label=f"largest error in probability: {shares.max():.0%}",
    )
    above.set(ylabel="log-probability", title="The sequence on which sampler and trainer differ most")
    below.set(xlabel="sampled token", ylabel="difference")
    above.legend()
    below.legend()
    return figure
