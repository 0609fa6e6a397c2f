"""What any sampling engine takes and gives."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from litpost.data.sequences import Ids
from litpost.errors import require, require_count
from litpost.seeding import Seed


@dataclass(frozen=True)
class SamplingRules:
    """Everything that shapes a sample. Nothing is inherited from the model. Temperature 0 is greedy."""

    max_new_tokens: int
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    stop_ids: tuple[int, ...] = ()
    stop_strings: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require_count("max_new_tokens", self.max_new_tokens)
        require(
            0 <= self.temperature < math.inf,
            f"temperature must be finite and at least 0; got {self.temperature}.",
        )
        require((self.top_k or 0) >= 0, f"top_k must not be negative; got {self.top_k}.")
        require(0 < self.top_p <= 1, f"top_p must be above 0 and at most 1; got {self.top_p}.")
        require(all(self.stop_strings), "A stop string must not be empty.")

    def room_for_prompt(self, context: int | None) -> int | None:
        """What a completion leaves of a model's context."""
        require(
            context is None or self.max_new_tokens < context,
            f"max_new_tokens={self.max_new_tokens} leaves no room for a prompt: "
            f"the model takes {context} tokens.",
        )
        return context and context - self.max_new_tokens


class Request(NamedTuple):
    """One sample to draw. It depends on the prompt and the seed, not on its neighbours or its rank.

    Attributes:
        limit: The most tokens to sample, if that is fewer than the rules allow.
        memory: An earlier completion's, which spares reading what the two have in common. For a
            reactive model, the state that it answers from.
        remember: Whether to give the completion a memory.
    """

    prompt: Ids
    seed: Seed
    limit: int | None = None
    memory: Any = None
    remember: bool = False


@dataclass
class Completion:
    """What was sampled for a request.

    Attributes:
        ids: The sampled tokens, with the one that stopped them.
        log_probs: Theirs under the full softmax at the sampling temperature (1 when greedy).
        finished: Whether a stop id or stop string ended it, and not the token limit.
        memory: The engine's cache of it, if asked for and there was room. It holds for a session.
    """

    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    finished: bool = False
    memory: Any = field(default=None, compare=False)


class Sampler(Protocol):
    def session(self, rows: int) -> AbstractContextManager[None]:
        """Several calls of `sample`, with about that many requests, while the weights do not change."""

    def sample(self, requests: Sequence[Request], rules: SamplingRules) -> list[Completion]:
        """One completion for each request, in order, from the model's current weights."""
