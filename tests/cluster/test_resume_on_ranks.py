"""Stopping and resuming on several ranks, and on another number of them."""

import os
import resource
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from safetensors.torch import load_file

from litpost import RunStopped
from litpost.callbacks import ExportModel, RunCheckpoint
from litpost.checkpoints.blueprint import export_checkpoint
from tests.processes import exit_codes, log_of, on_ranks, started
from tests.runs import ALGORITHMS, STEPS, AtStep, names_in, run, run_until
from tests.support import uneven_chats

STRATEGIES = {"ddp": lambda: "ddp", "fsdp2": ModelParallelStrategy}
MOMENTUM = {"optimizer": partial(torch.optim.SGD, momentum=0.9), "lr": 0.03}
CHANGING = [name for name in ALGORITHMS if "dropout" not in name]


def on(strategy, devices=2):
    return {"strategy": STRATEGIES[strategy](), "devices": devices}


def broken_and_unbroken(name, strategy, devices=2, stops=range(1, STEPS)):
    folder = f"{strategy}/{name}"
    for step in stops:
        run_until(step, name, folder, **on(strategy, devices))
    resumed = run(name, folder, callbacks=[ExportModel()], **on(strategy, devices))
    return resumed.weights, run(name, f"{folder}-unbroken", **on(strategy, devices)).weights


def all_on_two_ranks():
    results = {
        (name, strategy): broken_and_unbroken(name, strategy)
        for name in ALGORITHMS
        for strategy in STRATEGIES
    }
    for name in CHANGING:
        for strategy in STRATEGIES:
            run_until(3, name, f"{strategy}/{name}-changing", options=MOMENTUM, **on(strategy))
    run_until(
        2, folder="one file", strategy=ModelParallelStrategy(save_distributed_checkpoint=False), devices=2
    )
    results["one file"] = run(folder="one file", **on("fsdp2")).weights
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(folder):
    for name in CHANGING:
        run_until(1, name, folder / f"ddp/{name}-changing", options=MOMENTUM)
        shutil.copytree(folder / f"ddp/{name}-changing", folder / f"fsdp2/{name}-changing")
    return on_ranks(2, all_on_two_ranks, folder=folder)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("name", ALGORITHMS)
def test_the_same_ranks_resume_bit_for_bit(name, strategy, ranks):
    for results in ranks:
        assert torch.equal(*results[name, strategy])


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("name", CHANGING)
def test_a_run_goes_from_one_rank_to_two_and_back(name, strategy, ranks, folder):
    resumed = run(name, folder / f"{strategy}/{name}-changing", options=MOMENTUM)
    assert len(resumed.metrics) == 2
    torch.testing.assert_close(resumed.weights, run(name, options=MOMENTUM).weights, atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", ["sft", "reward", "ppo", "sft-dropout"])
def test_a_sharded_checkpoint_exports_what_the_run_did(name, ranks, folder):
    path = folder / f"fsdp2/{name}/checkpoints/step_000005.ckpt"
    assert names_in(path) == ["checkpoint.pt", "rank_0.pt", "rank_1.pt"]
    assert (path / "rank_1.pt").stat().st_size > 5 * (path / "checkpoint.pt").stat().st_size / 2
    export_checkpoint(path, "export")
    found, expected = (
        load_file(each / "export/model.safetensors") for each in (Path(), folder / f"fsdp2/{name}")
    )
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_sharded_ranks_can_write_one_file(ranks, folder):
    assert (folder / "one file/checkpoints/step_000002.ckpt").is_file()
    assert torch.equal(ranks[0]["one file"], ranks[0]["sft", "fsdp2"][1])


def on_three_ranks():
    return [broken_and_unbroken("dpo-lora", strategy, 3, [2]) for strategy in STRATEGIES]


def test_three_ranks_resume_bit_for_bit():
    """Only from three on does the order of a sum matter."""
    assert [torch.equal(*pair) for pair in on_ranks(3, on_three_ranks)[0]] == [True, True]


def signal_one_rank(strategy):
    warn = AtStep(2, lambda trainer: trainer.global_rank == 1 and signal.raise_signal(signal.SIGTERM))
    saver = RunCheckpoint(monitor="val/loss")
    with pytest.raises(RunStopped):
        run(saver=saver, callbacks=[warn], data={"validation": uneven_chats(3)}, **on(strategy))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_signal_to_one_rank_stops_all_at_one_step(strategy):
    on_ranks(2, signal_one_rank, strategy)
    assert names_in("run/checkpoints") == ["best", "step_000002.ckpt"]


def die_while_saving_shards():
    def arm(trainer):
        if trainer.global_rank == 1:
            signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    run(saver=RunCheckpoint(every_n_train_steps=1), callbacks=[AtStep(3, arm)], **on("fsdp2"))


def resume_shards():
    resumed = run(**on("fsdp2"))
    return len(resumed.metrics), torch.equal(resumed.weights, run(folder="unbroken", **on("fsdp2")).weights)


def test_half_written_and_damaged_shards_are_passed_over():
    with started(die_while_saving_shards, ranks=2) as processes:
        assert exit_codes(processes, 60) == [1, -signal.SIGKILL]
    assert names_in("run/checkpoints") == [
        ".step_000003.ckpt.unfinished",
        "step_000001.ckpt",
        "step_000002.ckpt",
    ]
    Path("run/checkpoints/step_000002.ckpt/rank_1.pt").unlink()
    assert on_ranks(2, resume_shards) == [(4, True)] * 2
    assert "rank_1.pt is missing" in log_of(0)
