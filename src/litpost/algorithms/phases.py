"""Where a step's time goes, and what to lower when memory runs out there."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from litpost.data.tree import tree_size
from litpost.hardware import default_cache_bytes, is_out_of_memory


class Clock:
    """On CUDA the device notes the times, so that work counts for the phase that queued it."""

    def __init__(self) -> None:
        self.start(torch.device("cpu"))

    def start(self, device: torch.device) -> None:
        self.device = device
        self._starts: list[tuple[str, Any]] = []
        self.switch("planning")

    def switch(self, phase: str) -> None:
        self.phase = phase
        self._starts.append((phase, self._now()))

    def seconds(self) -> dict[str, float]:
        """Each phase's, up to now. Only this waits for the device."""
        starts, totals = [*self._starts, ("", self._now())], dict[str, float]()
        if is_on_cuda := self.device.type == "cuda":
            starts[-1][1].synchronize()
        for (phase, start), (_, end) in pairwise(starts):
            totals[phase] = totals.get(phase, 0.0) + (
                start.elapsed_time(end) / 1000 if is_on_cuda else end - start
            )
        return totals

    def _now(self) -> Any:
        if self.device.type != "cuda":
            return time.perf_counter()
        return torch.cuda.current_stream(self.device).record_event(torch.cuda.Event(enable_timing=True))

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # Events cannot be copied.

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """An error leaves the clock in the phase that raised it."""
        outer = self.phase
        self.switch(phase)
        yield
        self.switch(outer)


class MemoryAdvice(Callback):
    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        if is_out_of_memory(exception):
            exception.add_note(f"Memory ran out. {_advice(pl_module)}")


def _advice(module: Any) -> str:
    phase, tokens = module.clock.phase, module.pack_tokens
    smaller = "Train with lora, or spread the model over more devices with strategy: fsdp2."
    if phase == "optimizer" or not (module.groups or module.trainer.validating):
        return f"The weights and the optimizer's state do not fit. {smaller}"
    if phase == "sampling":
        cache = (module.cache_bytes or default_cache_bytes(module.actor.device)) / 2**30
        halved = f"sampler_cache_gb to {cache / 2:.2g}, and micro_batch_tokens to {max(tokens // 2, 1)}"
        return f"It was sampling: set {halved}."
    if phase == "grading":
        return "It was grading: use a smaller judge or reward model, or serve the judge as an Endpoint."
    items = module.current_pack.items if module.current_pack else ()
    longest = max((tree_size([each.inputs for each in item.sequences]) for item in items), default=0)
    if longest < tokens and len(items) != 1:
        return f"Set micro_batch_tokens to {max(tokens // 2, longest, 1)}. It changes no result."
    reason = f"A row of {longest} tokens runs alone, so a lower micro_batch_tokens would not help."
    if not module.activation_checkpointing:
        return f"{reason} Set activation_checkpointing: true."
    return f"{reason} Limit rows to {longest // 2} tokens, with max_length and max_new_tokens. {smaller}"
