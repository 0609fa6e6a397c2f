"""The sampler's key-value cache. A prompt is stored once, and read once for all of its samples."""

from typing import TypeVar

from torch import Tensor

from litpost.sampling.memory import Memory

T = TypeVar("T")

# Attention reads a multiple of this many tokens, so that kernels and graphs are built for few shapes.
_WIDTH_STEP_ON_CPU, _WIDTH_STEP_ELSEWHERE = 32, 128


def _padded(tokens: int, like: Tensor) -> int:
    step = _WIDTH_STEP_ON_CPU if like.is_cpu else _WIDTH_STEP_ELSEWHERE
    return -(-tokens // step) * step


class _Shelf:
    """Preallocated slots. Those in use come first and are no wider than they need be, so they are contiguous.

    `tensors` alternate keys and values, layer by layer, each [slots, heads, width, head size].
    """

    def __init__(self, like: list[Tensor], slots: int, capacity: int) -> None:
        self.slots = slots
        self.lengths: list[int] = []
        self.width = 0
        self._memory = [each.new_empty(slots * capacity * each[0].numel()) for each in like]
        self.tensors = [each.new_empty(slots, each.shape[1], 0, each.shape[2]) for each in like]
        self._first: dict[int, list[Tensor]] = {}

    def first(self, slots: int) -> list[Tensor]:
        """Views of the first slots, each [slots x heads, width, head size]."""
        if slots not in self._first:
            self._first = {slots: [tensor[:slots].flatten(0, 1) for tensor in self.tensors]}
        return self._first[slots]

    def add(self, contents: list[Tensor]) -> None:
        """Fill the next slot with tensors of [tokens, heads, head size]."""
        self.fit([*self.lengths, len(contents[0])])
        for tensor, source in zip(self.tensors, contents, strict=True):
            tensor[len(self.lengths) - 1, :, : len(source)] = source.transpose(0, 1)

    def contents(self, slot: int) -> list[Tensor]:
        """Views of a slot, as [tokens, heads, head size]."""
        return [tensor[slot, :, : self.lengths[slot]].transpose(0, 1) for tensor in self.tensors]

    def release(self, slot: int) -> None:
        """The last slot in use takes its place."""
        length = self.lengths.pop()
        if slot < len(self.lengths):
            for tensor in self.tensors:
                tensor[slot, :, :length] = tensor[len(self.lengths), :, :length]
            self.lengths[slot] = length

    def fit(self, lengths: list[int]) -> None:
        """Make room for these lengths, keeping what is stored."""
        self.lengths, width = lengths, _padded(max(lengths), self.tensors[0])
        if width == self.width:
            return
        for index, (memory, old) in enumerate(zip(self._memory, self.tensors, strict=True)):
            kept = old[: len(lengths), :, :width].clone()
            slots, heads, _, size = old.shape
            # Zeroed, because a masked NaN would still spread.
            new = memory[: slots * heads * width * size].zero_().view(slots, heads, width, size)
            new[: len(lengths), :, : kept.shape[2]] = kept
            self.tensors[index] = new
        self.width, self._first = width, {}


class Cache:
    """Holds as many rows as fit in `budget` bytes, and at least one. `like` is any prompt's tensors."""

    def __init__(
        self, like: list[Tensor], prompt_lengths: list[int], rows: int, new_tokens: int, budget: int
    ) -> None:
        prompt_width, row_width = _padded(max(prompt_lengths), like[0]), _padded(new_tokens, like[0])
        tokens = budget // sum(tensor[0].nbytes for tensor in like)
        # Either each row may come to hold a prompt of its own, or there is room for every prompt.
        fitting = max(
            tokens // (row_width + prompt_width), (tokens - len(prompt_lengths) * prompt_width) // row_width
        )
        slots = min(max(fitting, 1), rows)
        self.prompts = _Shelf(like, min(slots, len(prompt_lengths)), prompt_width)
        self.rows = _Shelf(like, slots, row_width)
        self.prompt_of_row: list[int] = []
        self._prompt_keys: list[bytes] = []

    @property
    def free_rows(self) -> int:
        return self.rows.slots - len(self.prompt_of_row)

    def admit(self, memory: Memory, rows: int) -> None:
        """Start `rows` rows from what has been read."""
        if (key := memory.opening_ids.tobytes()) not in self._prompt_keys:
            self._prompt_keys.append(key)
            self.prompts.add(memory.opening)
        self.prompt_of_row += [self._prompt_keys.index(key)] * rows
        if len(memory.own[0]):
            for _ in range(rows):
                self.rows.add(memory.own)
        else:
            self.rows.lengths += [0] * rows

    def release(self, row: int) -> None:
        """Free a row, and its prompt if no other uses it. The last row takes its place."""
        prompt = pop_swapping(self.prompt_of_row, row)
        self.rows.release(row)
        if prompt not in self.prompt_of_row:
            pop_swapping(self._prompt_keys, prompt)
            self.prompts.release(prompt)
            moved = len(self._prompt_keys)
            self.prompt_of_row = [prompt if each == moved else each for each in self.prompt_of_row]

    def advance(self) -> None:
        """Make room for one more token in every row."""
        self.rows.fit([length + 1 for length in self.rows.lengths])
        self.prompts.fit(self.prompts.lengths)


def pop_swapping(items: list[T], index: int) -> T:
    """Remove an item by moving the last one into its place, as the cache does with its slots."""
    items[index], items[-1] = items[-1], items[index]
    return items.pop()
