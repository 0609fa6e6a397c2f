"""The errors that a user can fix."""

import math
import re
from collections.abc import Collection
from numbers import Integral, Real


class UsageError(ValueError):
    """A mistake in the settings or the data. The command line prints it without a traceback."""


class RowError(UsageError):
    """One row cannot be used. The data module adds where the row is and how to skip it."""


class RunStopped(SystemExit):
    """The run was asked to stop, and is saved. Every rank raises it."""

    STATUS = 75  # EX_TEMPFAIL: try again later.


def printable(message: object) -> str:
    """Messages quote users' files and models' text, which must not steer the terminal."""
    return "".join(each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in str(message))


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def is_url(path: object) -> bool:
    """A `Path` keeps only one of the two slashes."""
    return bool(re.match(r"[a-zA-Z][\w+.-]+:/", str(path)))


def require_local(folder: object) -> None:
    require(not is_url(folder), f"{folder} is a URL. Give a folder on a local or shared filesystem.")


def require_choice(name: str, value: str, choices: Collection[str]) -> None:
    require(value in choices, f"{name} must be one of {', '.join(choices)}; got {value!r}.")


def require_count(name: str, value: int) -> None:
    require(
        isinstance(value, Integral) and value >= 1,
        f"{name} must be a whole number of at least 1; got {value}.",
    )


def require_between(low: float, high: float, **settings: float) -> None:
    bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    for name, value in settings.items():
        require(
            isinstance(value, Real) and low <= value <= high and math.isfinite(value),
            f"{name} must be a number {bounds}; got {value!r}.",
        )


def require_instance(kind: type, **settings: object) -> None:
    """Each setting must be None or an object of that kind."""
    for name, value in settings.items():
        example = value.__name__ if isinstance(value, type) else None
        require(
            value is None or isinstance(value, kind),
            f"{name} must be an object, not a class: write {example}()."
            if example
            else f"{name} must be a {kind.__name__} object from litpost.objectives; got {value!r}.",
        )
