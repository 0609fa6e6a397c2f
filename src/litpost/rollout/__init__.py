"""Plays episodes and returns graded trajectories."""

from litpost.rollout.agents import ModelAgent, ScriptedAgent
from litpost.rollout.player import Occasion, Player, RolloutError
from litpost.rollout.trajectory import Trajectory

__all__ = ["ModelAgent", "Occasion", "Player", "RolloutError", "ScriptedAgent", "Trajectory"]
