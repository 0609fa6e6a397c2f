"""Training reactive models: five supervised stages, and Memory RL."""

from litpost.algorithms.memory.language import Autoregressive, JointLM, MaskedLM
from litpost.algorithms.memory.mrl import MRL
from litpost.algorithms.memory.stage import Stage
from litpost.algorithms.memory.supervised import MemoryAware, MemoryPretraining

__all__ = ["MRL", "Autoregressive", "JointLM", "MaskedLM", "MemoryAware", "MemoryPretraining", "Stage"]
