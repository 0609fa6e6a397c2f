import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from litpost.sampling import SamplingRules
from litpost.sampling.graphs import Recorder
from tests.sampling.test_sampler import COMMON_STOPS, DEVICES, ids_of, requests, sampler
from tests.tiny import tiny_model

RULES = SamplingRules(150, stop_ids=COMMON_STOPS[:4])


class Tape(TorchDispatchMode):
    """A graph for a CPU: it repeats the operations on the very same memory, and runs no Python between."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation not in (
            torch.ops.aten._local_scalar_dense.default,
            torch.ops.aten.lift_fresh.default,
        )
        self.operations.append((operation, args, kwargs or {}, result := operation(*args, **kwargs or {})))
        return result

    def replay(self):
        for operation, args, kwargs, result in self.operations:
            for kept, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                if kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)


class Taping:
    def record(self, work):
        with Tape() as tape:
            result = work()
        return tape.replay, result


def sampled_with(recorder, engine, monkeypatch):
    monkeypatch.setattr(Recorder, "on", lambda _: recorder)
    return engine.sample(requests(samples=5), RULES)


@pytest.mark.filterwarnings("error:CUDA graphs")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("cache_bytes", [None, 400_000])
@pytest.mark.parametrize("architecture", ["llama", "mistral", "qwen3"])
def test_replayed_steps_sample_the_same(architecture, cache_bytes, device, monkeypatch):
    engine = sampler(tiny_model(architecture).to(device), cache_bytes=cache_bytes)
    recorder, replays = Recorder.on(torch.device(device)) or Taping(), []
    record = recorder.record

    def counted(work):
        replay, result = record(work)
        return lambda: replays.append(replay()), result

    recorder.record = counted
    found, expected = (sampled_with(each, engine, monkeypatch) for each in (recorder, None))
    assert ids_of(found) == ids_of(expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.log_probs == pytest.approx(theirs.log_probs, abs=1e-4)
    assert len(replays) > 0.6 * max(map(len, ids_of(found)))


def test_a_graph_that_computes_something_else_is_not_used(monkeypatch):
    class Wrong:
        def record(self, work):
            result = work()
            return result.neg_, result

        def give_up(self):
            refusals.append(self)

    engine, refusals = sampler(tiny_model()), []
    with pytest.warns(UserWarning, match="CUDA graphs cannot be used"):
        found = sampled_with(Wrong(), engine, monkeypatch)
    assert len(refusals) == 1
    assert ids_of(found) == ids_of(sampled_with(None, engine, monkeypatch))
