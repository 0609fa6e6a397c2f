"""Environments, which take turns with the model."""

from litpost.environments.interface import Environment, Step
from litpost.environments.sql.environment import SQLEnvironment
from litpost.environments.tools import Tools, TRLEnvironment

__all__ = ["Environment", "SQLEnvironment", "Step", "TRLEnvironment", "Tools"]
