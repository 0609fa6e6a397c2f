"""Kills, full disks and damaged files."""

import os
import random
import resource
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from litpost import UsageError
from litpost.callbacks import RunCheckpoint
from litpost.checkpoints.pieces import Pieces
from tests.processes import exit_codes, log_of, started
from tests.runs import AtStep, names_in, run, run_until

STEPS = 8


def train(folder="run", callbacks=()):
    return run("grpo", folder, STEPS, callbacks, RunCheckpoint(every_n_train_steps=1))


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def be_killed(folder, how, step, chance):
    def at_a_file_operation(event, arguments):
        if event in ("open", "os.rename", "os.remove") and "checkpoints" in str(arguments[0]):
            operations.pop() if operations else die()

    def arm(_):
        if how == "any time":
            threading.Timer(0.2 * chance, die).start()
        elif how == "within a write":
            signal.signal(signal.SIGXFSZ, die)
            limit_files(int(20_000 + 300_000 * chance))
        else:
            sys.addaudithook(at_a_file_operation)

    operations = [None] * int(6 * chance)
    train(folder, [AtStep(step, arm)])
    signal.pause()


def test_twenty_kills_each_resume_to_the_unbroken_runs_weights():
    expected, moments, rng = train("unbroken").weights, set(), random.Random(0)
    caught_saving = 0
    for number, how in enumerate(["any time"] * 10 + ["within a write", "between file operations"] * 5):
        folder = f"run{number}"
        with started(be_killed, folder, how, rng.randint(1, STEPS - 2), rng.random()) as processes:
            assert exit_codes(processes) == [-signal.SIGKILL], log_of(0)
        caught_saving += any(Path(folder).glob("checkpoints/.*"))
        resumed = train(folder)
        moments.add(len(resumed.metrics))
        assert torch.equal(resumed.weights, expected)
        assert not any(Path(folder).glob("checkpoints/.*"))
    assert caught_saving >= 5 and len(moments) >= 5


def fill_the_disk():
    train(callbacks=[AtStep(3, lambda _: limit_files(50_000))])


def test_a_full_disk_stops_the_run_and_leaves_the_earlier_checkpoints():
    with started(fill_the_disk) as processes:
        assert exit_codes(processes) == [1]
    assert "Cannot write the checkpoint run/checkpoints/step_000003.ckpt: File too large. Earlier" in log_of(
        0
    )
    assert names_in("run/checkpoints") == ["step_000001.ckpt", "step_000002.ckpt"]
    assert torch.equal(train().weights, train("unbroken").weights)


def zero_the_middle(content):
    middle = len(content) // 2
    return content[:middle] + bytes(4096) + content[middle + 4096 :]


@pytest.mark.parametrize(
    "damage", [lambda content: content[:-9], lambda content: content[:5000], lambda _: b"", zero_the_middle]
)
def test_a_damaged_newest_checkpoint_is_passed_over_and_kept(damage):
    for step in (2, 4):
        run_until(step)
    newest = Path("run/checkpoints/step_000004.ckpt")
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.warns(UserWarning, match=r"step_000004\.ckpt is cut short, damaged"):
        resumed = run()
    assert len(resumed.metrics) == 3 and torch.equal(resumed.weights, run(folder="unbroken").weights)
    assert len(list(Path("run/checkpoints").glob("step_000004.ckpt.damaged*"))) == 1


@pytest.mark.filterwarnings("ignore:.*Looking for an earlier")
def test_a_run_with_only_damaged_checkpoints_does_not_start_over():
    run_until(2)
    os.truncate("run/checkpoints/step_000002.ckpt", 100)
    with pytest.raises(UsageError, match="Every checkpoint in run/checkpoints is damaged"):
        run()


def test_a_whole_checkpoint_that_cannot_be_loaded_is_not_called_damaged():
    run_until(2)
    torch.save({"state": Path()}, "run/checkpoints/step_000003.ckpt")
    with pytest.raises(UsageError, match="it holds more than plain tensors"):
        run()
    assert len(names_in("run/checkpoints")) == 2


@given(st.lists(st.integers(0, 4), min_size=1, max_size=5), st.integers(0, 22), st.integers(0, 22))
def test_pieces_give_any_rows_of_the_whole(sizes, start, stop):
    whole = torch.arange(2 * sum(sizes)).view(sum(sizes), 2)
    assert torch.equal(Pieces(list(whole.split(sizes)))[start:stop], whole[start:stop])
