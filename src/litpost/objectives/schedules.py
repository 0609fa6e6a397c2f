"""Learning-rate schedules: a linear warm-up, then a shape."""

import math
from abc import ABC, abstractmethod

from litpost.errors import require


def require_span(name: str, span: float) -> None:
    require(
        0 <= span < 1 or (span >= 1 and span % 1 == 0),
        f"{name} must be a fraction below 1 or a whole number of steps; got {span}.",
    )


def span_steps(span: float, total_steps: float) -> int:
    """Below 1, `span` is a fraction of the run. From 1, it is a number of steps."""
    # Rounded first, or a tenth of 30 steps would be 4.
    return math.ceil(round(span * total_steps, 6)) if 0 < span < 1 else int(span)


class Schedule(ABC):
    """Gives each step's share of the peak learning rate. No step has a rate of zero.

    Args:
        warmup: Below 1, the fraction of the run spent warming up. From 1, a number of steps.
    """

    needs_total_steps = True

    def __init__(self, warmup: float = 0.1) -> None:
        require_span("warmup", warmup)
        self.warmup = warmup

    def __call__(self, step: int, total_steps: float) -> float:
        """`step` counts from 0. `total_steps` is infinite in a run with no limit."""
        require(
            math.isfinite(total_steps) or not (0 < self.warmup < 1 or self.needs_total_steps),
            f"The {type(self).__name__} schedule needs the length of the run: set trainer.max_steps or "
            "trainer.max_epochs, or use Constant with its warmup in steps.",
        )
        warmup_steps = span_steps(self.warmup, total_steps)
        if step < warmup_steps:
            return (step + 1) / warmup_steps
        return self.after_warmup(step, warmup_steps, total_steps)

    @abstractmethod
    def after_warmup(self, step: int, warmup_steps: int, total_steps: float) -> float: ...


class Constant(Schedule):
    """The peak rate throughout.

    Args:
        warmup: Below 1, the fraction of the run spent warming up. From 1, a number of steps.
    """

    needs_total_steps = False

    def __init__(self, warmup: float = 0.0) -> None:
        super().__init__(warmup)

    def after_warmup(self, step: int, warmup_steps: int, total_steps: float) -> float:
        return 1.0


class InverseSqrt(Schedule):
    """Falls with the square root of the step."""

    needs_total_steps = False

    def after_warmup(self, step: int, warmup_steps: int, total_steps: float) -> float:
        return math.sqrt(max(warmup_steps, 1) / (step + 1))


class _Decay(Schedule):
    """Falls from the peak to a floor at the end of the run.

    Args:
        warmup: Below 1, the fraction of the run spent warming up. From 1, a number of steps.
        floor: The final rate as a fraction of the peak.
    """

    def __init__(self, warmup: float = 0.1, floor: float = 0.1) -> None:
        super().__init__(warmup)
        require(0 <= floor <= 1, f"floor must be between 0 and 1; got {floor}.")
        self.floor = floor

    def after_warmup(self, step: int, warmup_steps: int, total_steps: float) -> float:
        progress = min((step - warmup_steps) / max(total_steps - warmup_steps, 1), 1.0)
        return self.floor + (1 - self.floor) * self.height(progress)

    @abstractmethod
    def height(self, progress: float) -> float:
        """From 1 to 0 as `progress` goes from 0 to 1."""


class Cosine(_Decay):
    """Half a cosine wave from the peak to the floor."""

    def height(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


class Linear(_Decay):
    """A straight line from the peak to the floor."""

    def height(self, progress: float) -> float:
        return 1 - progress


class StableDecay(_Decay):
    """Holds the peak, then falls in a straight line to the floor.

    Args:
        warmup: Below 1, the fraction of the run spent warming up. From 1, a number of steps.
        floor: The final rate as a fraction of the peak.
        decay: The fraction of the steps after warm-up that is spent falling.
    """

    def __init__(self, warmup: float = 0.1, floor: float = 0.1, decay: float = 0.2) -> None:
        super().__init__(warmup, floor)
        require(0 < decay <= 1, f"decay must be above 0 and at most 1; got {decay}.")
        self.decay = decay

    def height(self, progress: float) -> float:
        return min((1 - progress) / self.decay, 1.0)
