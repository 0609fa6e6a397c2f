"""Plays episodes and returns graded trajectories."""

from litpost.rollout.player import Player
from litpost.rollout.trajectory import Trajectory

__all__ = ["Player", "Trajectory"]
