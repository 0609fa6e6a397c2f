"""Decoding steps as CUDA graphs, so that a step is one launch and not a thousand."""

import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from litpost.hardware import is_out_of_memory
from litpost.sampling.cache import Cache
from litpost.sampling.decode_attention import DecodeAttention
from litpost.sampling.fused import FusedBackbone

# A capture costs a few steps, so a shape must have lasted this many.
_STEPS_BEFORE_CAPTURE = 3
_FAILED: set[torch.device] = set()


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Only one, because cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)


class Recorder:
    """Captures work on a device. The graphs share their memory, so a result lasts until the next replay."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, _side_stream(device)
        self.pool: Any = None

    @classmethod
    def on(cls, device: torch.device) -> "Recorder | None":
        return cls(device) if device.type == "cuda" and device not in _FAILED else None

    def record(self, work: Callable[[], Tensor]) -> tuple[Callable[[], Any], Tensor]:
        """What repeats the work, and where that leaves its result."""
        if self.pool is None:
            # Once, where `torch.cuda.graph` would each time. Nothing else frees earlier graphs' pools.
            torch.cuda.empty_cache()
            self.pool = torch.cuda.graph_pool_handle()
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.device)
        self.stream.wait_stream(current)
        try:
            with torch.cuda.stream(self.stream):
                work()  # cuBLAS sets itself up for each stream.
                with torch.inference_mode(False):  # The generator's state outlives this graph.
                    graph.capture_begin(self.pool, capture_error_mode="thread_local")
                try:
                    result = work()
                finally:
                    graph.capture_end()
        finally:
            current.wait_stream(self.stream)
        return graph.replay, result

    def give_up(self) -> None:
        _FAILED.add(self.device)


@dataclass
class _Graph:
    inputs: tuple[Tensor, ...]
    attention: DecodeAttention
    replay: Callable[[], Any]
    result: Tensor


class GraphedSteps:
    """The steps on one cache. Rows are padded to a few shapes, and each shape has its graph."""

    def __init__(self, backbone: FusedBackbone, cache: Cache, recorder: Recorder) -> None:
        self.backbone, self.cache, self.recorder = backbone, cache, recorder
        self._graphs: dict[tuple[int, ...], _Graph] = {}
        self._uses = Counter[tuple[int, ...]]()
        self._is_trusted = True

    def __call__(self, tokens: Tensor) -> Tensor:
        attention = DecodeAttention(self.cache, few_shapes=True)
        padded = torch.nn.functional.pad(tokens, (0, len(attention.positions) - len(tokens)))
        inputs = self.backbone.start(padded, attention.positions)
        if graph := self._graphs.get(attention.shape):
            for kept, new in zip(graph.inputs, inputs, strict=True):
                kept.copy_(new)
            graph.attention.become(attention)
            graph.replay()
            return graph.result[: len(tokens)].clone()
        hidden = self.backbone.finish(*inputs, attention)
        self._uses[attention.shape] += 1
        if self._is_trusted and self._uses[attention.shape] >= _STEPS_BEFORE_CAPTURE:
            self._capture(inputs, attention, hidden)
        return hidden[: len(tokens)]

    def _capture(
        self, inputs: tuple[Tensor, Tensor, Tensor], attention: DecodeAttention, expected: Tensor
    ) -> None:
        """Runs the last step again, which stores the same keys and values."""
        try:
            replay, result = self.recorder.record(lambda: self.backbone.finish(*inputs, attention.rewound()))
            replay()
            torch.testing.assert_close(result, expected, rtol=0.02, atol=0.02, equal_nan=True)
        except (RuntimeError, AssertionError) as error:
            reason = str(error).partition("\n")[0]
            warnings.warn(f"CUDA graphs cannot be used ({reason}). Sampling will be slower.", stacklevel=1)
            self._is_trusted = False
            if not is_out_of_memory(error):  # Another call may have more room.
                self.recorder.give_up()
            self._graphs.clear()
            self.backbone.finish(*inputs, attention.rewound())  # Mends whatever the graph stored.
        else:
            self._graphs[attention.shape] = _Graph(inputs, attention, replay, result)
