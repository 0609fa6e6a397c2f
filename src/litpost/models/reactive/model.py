"""The whole reactive model."""

from os import PathLike
from typing import Self

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from litpost.models.reactive.config import ReactiveConfig, ReactivePart, require_same_shape
from litpost.models.reactive.memory import MemoryAttention
from litpost.models.reactive.parts import ReactiveDecoder, ReactiveEncoder


class ReactiveModel(ReactivePart):
    """`forward` answers from a memory, and `write` gives the next memory. The caller keeps it."""

    def __init__(self, config: ReactiveConfig) -> None:
        super().__init__(config)
        self.decoder = ReactiveDecoder(config)
        self.encoder = ReactiveEncoder(config)
        self.memory = MemoryAttention(config)
        self.post_init()

    @classmethod
    def from_parts(cls, decoder: str | PathLike, encoder: str | PathLike, memory: str | PathLike) -> Self:
        """From where each part's own `save_pretrained` wrote it. The memory's settings are the model's."""
        parts = {
            "decoder": ReactiveDecoder.load(decoder),
            "encoder": ReactiveEncoder.load(encoder),
            "memory": MemoryAttention.load(memory),
        }
        require_same_shape(*parts.values())
        config = parts["memory"].config
        config.encoder_reads_memory, config.name_or_path = parts["encoder"].config.encoder_reads_memory, ""
        model = cls(config)
        for name, part in parts.items():
            model.get_submodule(name).load_state_dict(part.state_dict())
        return model

    def with_slots(self, slots: int) -> Self:
        """A copy with a larger or smaller memory. The slots that both have are kept."""
        model = type(self)(self.config.but(slots=slots))
        for name, old in self.state_dict().items():
            new = model.state_dict()[name]
            shared = tuple(map(slice, map(min, old.shape, new.shape)))
            new[shared] = old[shared]
        return model

    def new_memory(self, rows: int = 1) -> Tensor:
        """Of conversations that have not begun: [rows, layers, slots, width]."""
        return self.memory.initial.float().expand(rows, -1, -1, -1)

    def forward(self, input_ids: Tensor, memory: Tensor | None = None) -> Tensor:
        """The logits of each next token."""
        memory = self.new_memory(len(input_ids)) if memory is None else memory
        return self.decoder.head(self.decoder(input_ids, self.decoder.blocks.recall(memory)))

    def encode(self, input_ids: Tensor, allowed: Tensor, memory: Tensor) -> Tensor:
        return self.encoder(self.decoder.embedding(input_ids), allowed, memory)

    def write(self, input_ids: Tensor, memory: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """`input_ids` are a query and its answer."""
        allowed = (torch.ones_like(input_ids) if attention_mask is None else attention_mask).bool()
        return self.memory(memory, self.encode(input_ids, allowed, memory), allowed)

    def parts(self) -> dict[str, list[nn.Module]]:
        """The modules that are unfrozen together. They hold each parameter once."""
        readers = [
            block.reader for part in (self.decoder, self.encoder) for block in part.blocks if block.reader
        ]
        rest: list[nn.Module] = []
        for part in (self.decoder, self.encoder):
            rest += [each for each in part.children() if each is not part.blocks]
            rest += [each for block in part.blocks for each in block.children() if each is not block.reader]
        return {"rest": rest, "memory": [self.memory], "cross_attention": readers}  # type: ignore[dict-item]

    def get_input_embeddings(self) -> nn.Module:
        return self.decoder.embedding

    def get_output_embeddings(self) -> nn.Module:
        return self.decoder.head


AutoConfig.register(ReactiveConfig.model_type, ReactiveConfig)
AutoModelForCausalLM.register(ReactiveConfig, ReactiveModel)
