"""A model that sees only the current query, and keeps the conversation in a memory of fixed size."""

from litpost.models.reactive.config import ReactiveConfig
from litpost.models.reactive.memory import MemoryAttention
from litpost.models.reactive.model import ReactiveModel
from litpost.models.reactive.parts import ReactiveCritic, ReactiveDecoder, ReactiveEncoder
from litpost.models.reactive.runner import ReactiveRunner

__all__ = [
    "MemoryAttention",
    "ReactiveConfig",
    "ReactiveCritic",
    "ReactiveDecoder",
    "ReactiveEncoder",
    "ReactiveModel",
    "ReactiveRunner",
]
