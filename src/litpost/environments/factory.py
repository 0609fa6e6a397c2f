"""A new environment for each episode."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from litpost.data import Row
from litpost.environments.interface import Environment
from litpost.environments.tools import TRLEnvironment
from litpost.errors import UsageError, require

# One to copy for each episode, or something that makes one. TRL's factories are accepted too.
EnvironmentSource = Environment | Callable[[], Any] | type[object]


class EnvironmentFactory:
    def __init__(self, source: EnvironmentSource | Mapping[str, Callable[[], Any]]) -> None:
        self.source = TRLEnvironment(source) if isinstance(source, Mapping) else source
        require(
            isinstance(self.source, Environment) or callable(self.source),
            f"environment must be an Environment, or a class or function that makes one; got {source!r:.60}.",
        )

    def __call__(self) -> Environment:
        if isinstance(self.source, Environment):
            try:
                return copy.deepcopy(self.source)
            except TypeError as error:
                raise UsageError(
                    f"it cannot be copied for each episode ({error}). Give its class instead."
                ) from None
        made = self.source()
        return made if isinstance(made, Environment) else TRLEnvironment(lambda: made)

    def check(self, row: Row) -> None:
        if isinstance(self.source, Environment):
            self.source.check(row)
