"""Where a step's time goes, and what to lower when memory runs out there."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from litpost.data.tree import tree_size
from litpost.hardware import default_cache_bytes, is_out_of_memory


class Clock:
    def __init__(self) -> None:
        self.start(torch.device("cpu"))

    def start(self, device: torch.device) -> None:
        self.device, self.phase = device, "planning"
        self.seconds: dict[str, float] = {}
        self._since = time.perf_counter()

    def switch(self, phase: str) -> None:
        if self.device.type == "cuda":  # Or its work would count for whichever phase next waits for it.
            torch.cuda.synchronize(self.device)
        now = time.perf_counter()
        self.seconds[self.phase] = self.seconds.get(self.phase, 0.0) + now - self._since
        self.phase, self._since = phase, now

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
