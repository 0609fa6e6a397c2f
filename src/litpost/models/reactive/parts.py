"""The decoder, the encoder and the critic. Rows are padded on the right."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from litpost.models.reactive.config import ReactiveConfig, ReactivePart, require_same_shape
from litpost.models.reactive.layers import Block, Context, Norm, Rotary


class Blocks(nn.ModuleList):
    def __init__(self, config: ReactiveConfig, reads_memory: bool) -> None:
        super().__init__(Block(config, reads_memory) for _ in range(config.num_hidden_layers))

    def recall(self, memory: Tensor | None, allowed: Tensor | None = None) -> list[Context | None]:
        """Each layer's keys and values of the memory, which hold for a whole interaction."""
        readers: Any = [None if memory is None else block.reader for block in self]
        return [each and each.context(memory[:, index], allowed) for index, each in enumerate(readers)]  # type: ignore[index]

    def both_ways(
        self, states: Tensor, allowed: Tensor, memory: Tensor | None, config: ReactiveConfig
    ) -> Iterator[Tensor]:
        rotary = Rotary.at(torch.arange(states.shape[1], device=states.device)[None], config)
        for block, slots in zip(self, self.recall(memory), strict=True):
            yield (states := block(states, rotary, slots, lambda own: own._replace(allowed=allowed)))


class ReactiveDecoder(ReactivePart):
    """Holds the embedding, which the encoder uses too."""

    def __init__(self, config: ReactiveConfig) -> None:
        super().__init__(config)
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.blocks = Blocks(config, reads_memory=True)
        self.norm = Norm(config.hidden_size)
        self.head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(
        self,
        ids: Tensor,
        recalled: Sequence[Context | None],
        positions: Tensor | None = None,
        keep: Callable[[int, Context], Context | None] = lambda layer, own: None,
    ) -> Tensor:
        """The states before the head. `keep` gets each layer's keys and values, and may give a cache's."""
        positions = torch.arange(ids.shape[1], device=ids.device)[None] if positions is None else positions
        states, rotary = self.embedding(ids), Rotary.at(positions, self.config)
        for layer, (block, slots) in enumerate(zip(self.blocks, recalled, strict=True)):
            states = block(states, rotary, slots, partial(keep, layer))
        return self.norm(states)


class ReactiveEncoder(ReactivePart):
    """Reads an interaction both ways. Its head is for masked language modelling only."""

    def __init__(self, config: ReactiveConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.blocks = Blocks(config, config.encoder_reads_memory)
        self.transform = nn.Sequential(nn.Linear(width, width), nn.GELU(), Norm(width, centres=True))
        self.head = nn.Linear(width, config.vocab_size)
        self.post_init()

    def forward(self, embedded: Tensor, allowed: Tensor, memory: Tensor) -> Tensor:
        """Every layer's states: [rows, layers, places, width]."""
        return torch.stack(list(self.blocks.both_ways(embedded, allowed, memory, self.config)), 1)


class ReactiveCritic(ReactivePart):
    """An encoder of its own, a mean over the tokens, and a scalar. It may read the actor's memory."""

    def __init__(self, config: ReactiveConfig) -> None:
        super().__init__(config)
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.blocks = Blocks(config, config.encoder_reads_memory)
        self.norm = Norm(config.hidden_size)
        self.value = nn.Linear(config.hidden_size, 1)
        self.post_init()

    @classmethod
    def for_actor(
        cls, decoder: ReactiveDecoder, encoder: ReactiveEncoder, source: str | None, reads_memory: bool
    ) -> Self:
        """A saved one, or a copy of the encoder that values all at 0. It reads as the decoder does."""
        if source is not None:
            critic = cls.load(source)
            require_same_shape(critic, encoder)
            return critic
        with torch.random.fork_rng([]):
            critic = cls(encoder.config.but(encoder_reads_memory=reads_memory))
        given = decoder.state_dict() | encoder.state_dict()
        zeros = {f"value.{name}": torch.zeros_like(each) for name, each in critic.value.state_dict().items()}
        critic.load_state_dict({name: (given | zeros)[name] for name in critic.state_dict()})
        return critic

    def forward(self, ids: Tensor, allowed: Tensor, memory: Tensor | None = None) -> Tensor:
        *_, states = self.blocks.both_ways(self.embedding(ids), allowed, memory, self.config)
        mean = (self.norm(states) * allowed[..., None]).sum(1) / allowed.sum(1, keepdim=True)
        with torch.autocast(mean.device.type, enabled=False):
            return nn.functional.linear(mean.float(), self.value.weight.float(), self.value.bias.float())[
                :, 0
            ]
