"""The errors that a user can fix."""

import math
from collections.abc import Collection
from numbers import Integral


class UsageError(ValueError):
    """A mistake in the settings or the data. The command line prints it without a traceback."""


class RowError(UsageError):
    """One row cannot be used. The data module adds where the row is and how to skip it."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def require_choice(name: str, value: str, choices: Collection[str]) -> None:
    require(value in choices, f"{name} must be one of {', '.join(choices)}; got {value!r}.")


def require_count(name: str, value: int) -> None:
    require(
        isinstance(value, Integral) and value >= 1,
        f"{name} must be a whole number of at least 1; got {value}.",
    )


def require_between(low: float, high: float, **settings: float | None) -> None:
    """Each setting that is given must be finite and within the bounds."""
    bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    for name, value in settings.items():
        require(
            value is None or (low <= value <= high and math.isfinite(value)),
            f"{name} must be a number {bounds}; got {value}.",
        )
