"""The sampler's key-value cache."""

from collections.abc import Iterator

import torch
from torch import Tensor

from litpost.models.attention import Attention, LayerOptions, additive_mask, attention_weights

# Attention reads the cache in multiples of this, so that kernels are built for few shapes.
_WIDTH_STEP = 32


def padded_width(tokens: int) -> int:
    return -(-tokens // _WIDTH_STEP) * _WIDTH_STEP


class SlotCache:
    """Allocated once, with a slot for each row being decoded. The rows in use are always the first ones.

    `tensors` alternate keys and values, layer by layer, each [slots, heads, capacity, head size].
    """

    def __init__(self, like: list[Tensor], slots: int, capacity: int) -> None:
        self.slots = slots
        self.tensors = [each.new_zeros(slots, each.shape[1], capacity, each.shape[2]) for each in like]
        self.lengths: list[int] = []

    def admit(self, prompt: list[Tensor], rows: int) -> None:
        """Start `rows` rows from one prompt's keys and values, each [tokens, heads, head size]."""
        first, length = len(self.lengths), len(prompt[0])
        for tensor, source in zip(self.tensors, prompt, strict=True):
            tensor[first : first + rows, :, :length] = source.transpose(0, 1)
        self.lengths += [length] * rows

    def release(self, row: int) -> None:
        """Free a row. The last row takes its place."""
        length = self.lengths.pop()
        if row < len(self.lengths):
            for tensor in self.tensors:
                tensor[row, :, :length] = tensor[len(self.lengths), :, :length]
            self.lengths[row] = length

    def advance(self) -> tuple[Tensor, Attention]:
        """The position of each row's next token, and the attention that stores and reads it."""
        positions = torch.tensor(self.lengths, device=self.tensors[0].device)
        self.lengths = [length + 1 for length in self.lengths]
        return positions, _DecodeAttention(iter(self.tensors), positions, padded_width(max(self.lengths)))


class _DecodeAttention:
    def __init__(self, tensors: Iterator[Tensor], positions: Tensor, width: int) -> None:
        self.tensors = tensors
        self.positions = positions
        self.rows = torch.arange(len(positions), device=positions.device)
        self.width = width
        self.masks: dict[int | None, Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        keys, values = self._store(key), self._store(value)
        if options.window not in self.masks:
            distance = self.positions[:, None] - torch.arange(self.width, device=query.device)
            allowed = (distance >= 0) & (distance < (options.window or self.width))
            self.masks[options.window] = additive_mask(allowed, query.dtype)[:, None, None]
        # The heads that share a key head are that head's queries, so the cache is read once.
        scores = query.unflatten(1, (key.shape[1], -1)) @ keys.mT
        return (attention_weights(scores, self.masks[options.window], options) @ values).flatten(1, 2)

    def _store(self, new: Tensor) -> Tensor:
        tensor = next(self.tensors)
        tensor[self.rows, :, self.positions] = new
        return tensor[: len(new), :, : self.width]
