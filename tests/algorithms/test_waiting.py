"""The host must not wait for the device while it still has work to queue."""

import sys
from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode

from litpost.sampling import SamplingRules
from tests.sampling.test_sampler import DEVICES, requests, sampler
from tests.support import (
    dpo,
    fit,
    grpo,
    kto,
    labelled,
    pairs,
    ppo,
    prompts,
    reward_modeling,
    sft,
    uneven_chats,
)
from tests.tiny import tiny_model

READS = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__"}
RUNS = {
    "sft": (sft, uneven_chats),
    "dpo": (dpo, pairs),
    "kto": (kto, labelled),
    "reward": (reward_modeling, pairs),
    "grpo": (grpo, prompts),
    "ppo": (lambda **options: ppo(critic_warmup=0, **options), prompts),
}


class Waits(TorchFunctionMode):
    """Notes the calls that would wait, were their tensors on a GPU."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        is_masked = name == "__getitem__" and getattr(args[1], "dtype", None) == torch.bool
        is_copy = (name == "tensor" and "device" in kwargs) or (
            name == "to" and any(isinstance(each, torch.device) for each in args)
        )
        caller = sys._getframe(1).f_code.co_name
        if name in READS or is_masked or (is_copy and caller != "to_device"):
            self.found.append(f"{name} in {caller}")
        return function(*args, **kwargs)


@contextmanager
def never_waiting(device):
    if device == "cpu":
        with Waits() as waits:
            yield
        assert not waits.found
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", RUNS)
def test_packs_are_queued_without_waiting(name, device):
    build, rows = RUNS[name]
    module, checked = build(micro_batch_tokens=80), []
    ordinary = module.training_step

    def training_step(batch, batch_idx):
        if not module.global_step:  # Routes and kernels are tried out on first use.
            return ordinary(batch, batch_idx)
        with never_waiting(device):
            checked.append(len(module._updates[0].packs))
            return ordinary(batch, batch_idx)

    module.training_step = training_step
    fit(module, rows(), 2, accelerator=device, precision="bf16-mixed")
    assert checked[0] > 1


def test_decoding_reads_once_for_each_token():
    engine = sampler(tiny_model())
    with Waits() as waits:
        engine.sample(requests(), SamplingRules(9))
    assert waits.found == ["tolist in extend"] * 9
