"""A run that is stopped and taken up again is the run that was never stopped."""

import shutil
from functools import partial

import fsspec
import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, OnExceptionCheckpoint, WeightAveraging
from lightning.pytorch.loggers import Logger

from litpost import ChatData, RunStopped, UsageError
from litpost.callbacks import RunCheckpoint
from litpost.objectives import Constant, Linear
from tests.runs import ALGORITHMS, STEPS, AtStep, contents, exit_after, names_in, run, run_until
from tests.support import fit, flat, sft, uneven_chats
from tests.tiny import tiny_model


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_run_stopped_after_every_step_ends_with_the_unbroken_runs_weights(name):
    unbroken = run(name, "unbroken")
    for step in range(1, STEPS):
        run_until(step, name)
    resumed = run(name)
    assert torch.equal(resumed.weights, unbroken.weights)
    assert resumed.series("train/loss") == unbroken.series("train/loss")[-1:]
    assert not torch.equal(resumed.weights, flat(ALGORITHMS[name][0]().parameters()))


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("name", ["grpo", "dpo-lora"])
def test_half_precision_resumes_exactly(name, precision):
    run_until(3, name, precision=precision)
    assert torch.equal(
        run(name, precision=precision).weights, run(name, "unbroken", precision=precision).weights
    )


class Diary(Logger):
    name = version = ""

    def __init__(self):
        super().__init__()
        self.entries = []

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        self.entries.append((step, {name: each for name, each in metrics.items() if "second" not in name}))


@pytest.mark.parametrize("stop", range(1, 6))
@pytest.mark.parametrize(
    "limits",
    [
        {"steps": 6},
        {"steps": -1, "max_epochs": 3},
        {"steps": -1, "max_epochs": 3, "check_val_every_n_epoch": 2},
        {"steps": 7, "val_check_interval": 3, "check_val_every_n_epoch": None},
        {"steps": 6, "val_check_interval": 1},
    ],
    ids=["steps", "epochs", "every-other-epoch", "across-epochs", "every-step"],
)
def test_steps_epochs_rates_and_validations_are_logged_as_if_unbroken(limits, stop):
    settings = {"data": {"validation": uneven_chats(2)}, "log_every_n_steps": 1} | limits
    unbroken, broken = Diary(), Diary()
    run(folder="unbroken", logger=unbroken, **settings)
    run_until(stop, logger=broken, **settings)
    run(logger=broken, **settings)
    assert broken.entries == unbroken.entries
    assert any("val/loss" in metrics for _, metrics in unbroken.entries)


@pytest.mark.parametrize("stop", [2, 3])
def test_a_stock_checkpoint_at_or_within_an_epoch_resumes_under_max_epochs(stop):
    def train(**settings):
        return fit(sft(lr=1e-2), ChatData(uneven_chats(5), batch_size=3), -1, max_epochs=3, **settings)

    every = {"every_n_epochs": 1} if stop == 2 else {"every_n_train_steps": 1}
    unbroken = train(
        callbacks=[ModelCheckpoint(".", "{step}", save_top_k=-1, **every)], enable_checkpointing=True
    )
    resumed = train(ckpt_path=f"step={stop}.ckpt")
    assert len(resumed.metrics) == 6 - stop and torch.equal(resumed.weights, unbroken.weights)


class RowsSeen(L.Callback):
    def __init__(self):
        self.rows = []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.rows += [each.sequences[0].ids.tobytes() for each in batch.examples]


def test_no_row_is_skipped_or_repeated_when_the_batch_does_not_divide_the_data():
    seen = RowsSeen()
    rows = [{"text": str(number + 1000)} for number in range(1000)]
    settings = {"steps": -1, "max_epochs": 2, "data": {"train": rows, "batch_size": 128}, "callbacks": [seen]}
    run_until(11, **settings)
    run(**settings)
    assert len(seen.rows) == 2000 and len(set(seen.rows[:1000])) == len(set(seen.rows[1000:])) == 1000


@pytest.mark.parametrize("name", ["dpo", "dpo-lora", "grpo"])
def test_the_reference_is_still_the_starting_model(name):
    run_until(2, name)
    module, ids = run(name).module, torch.arange(9)[None]
    assert torch.equal(module.reference.float()(ids).logits, tiny_model()(ids).logits)
    assert not torch.equal(module.actor(ids).logits, tiny_model()(ids).logits)


def test_more_steps_follow_the_longer_schedule_from_the_first_of_them():
    options = {"schedule": Linear(warmup=0, floor=0)}
    run(steps=2, options=options)
    assert run(steps=5, options=options).series("train/lr") == pytest.approx([6e-3, 4e-3, 2e-3])


def test_a_finished_run_gives_its_weights_and_changes_nothing(caplog):
    first, before = run(), contents("run")
    for steps in (STEPS, 2):
        again = run(steps=steps)
        assert again.metrics == [] and torch.equal(again.weights, first.weights)
    assert contents("run") == before and "The run in run finished at step 5" in caplog.text


def test_an_unfinished_run_is_not_called_finished_for_being_given_fewer_steps():
    run_until(3)
    with pytest.raises(UsageError, match="is at step 3, past the 2"):
        run(steps=2)


def test_an_early_stopped_run_stays_stopped_until_it_is_given_more_steps(caplog):
    def train(steps):
        stopper = EarlyStopping("val/loss", min_delta=100, patience=1)
        return run(steps=steps, callbacks=[stopper], data={"validation": uneven_chats(2)})

    assert len(train(9).metrics) == 4
    before = contents("run")
    assert train(9).metrics == [] and contents("run") == before
    assert "stopped early at step 4" in caplog.text
    assert len(train(10).metrics) == 2


def test_a_run_that_used_up_its_time_goes_on_with_more():
    train = partial(run, options={"schedule": Constant()})
    taken = len(train(steps=10_000, max_time={"milliseconds": 300}).metrics)
    assert taken and train(steps=10_000, max_time={"milliseconds": 300}).metrics == []
    assert len(train(steps=taken + 2, max_time={"hours": 1}).metrics) == 2


def test_one_module_can_continue_its_own_run():
    module = sft(lr=1e-2, schedule=Constant())
    unbroken = run(folder="unbroken", options={"schedule": Constant()})
    for steps in (2, STEPS):
        fit_in("run", module, steps)
    assert torch.equal(flat(module.parameters()), unbroken.weights)


def fit_in(folder, module, steps=STEPS, callbacks=()):
    data = ChatData(uneven_chats(5), batch_size=3)
    return fit(
        module, data, steps, [RunCheckpoint(), *callbacks], enable_checkpointing=True, default_root_dir=folder
    )


def test_a_module_that_crashed_before_any_checkpoint_does_not_pass_for_a_new_one():
    module = sft(lr=1e-2)
    with pytest.raises(ZeroDivisionError):
        fit_in("run", module, callbacks=[AtStep(2, lambda _: 1 / 0)])
    with pytest.raises(UsageError, match="part-way through a fit"):
        fit_in("run", module)


def test_a_second_stage_starts_from_the_firsts_weights_and_only_from_those():
    def both_stages(*callbacks):
        fit_in("first", module := sft(lr=1e-2), 2)
        return fit_in("second", module, callbacks=callbacks)

    with pytest.raises(RunStopped):
        both_stages(exit_after(2))
    with pytest.raises(UsageError, match="starting weights: changed"):
        fit_in("second", sft(lr=1e-2))
    assert len(both_stages().metrics) == 3


def test_a_finished_run_gives_its_averaged_weights_again():
    first, again = (run(callbacks=[WeightAveraging()]) for _ in range(2))
    assert torch.equal(first.weights, again.weights)
    assert not torch.equal(first.weights, run(folder="plain").weights)


@pytest.mark.filterwarnings("ignore:.*ckpt_path")
def test_lightnings_own_checkpoints_work_beside_ours():
    def others():
        return [
            OnExceptionCheckpoint("run"),
            ModelCheckpoint("memory://backup", "{step}", every_n_train_steps=1),
        ]

    run_until(2, callbacks=others(), options={"lr": np.float64(1e-2)})
    assert torch.equal(run(callbacks=others()).weights, run(folder="unbroken").weights)
    assert fsspec.filesystem("memory").exists("backup/step=5.ckpt") and names_in(".") == ["run", "unbroken"]


def test_a_run_folder_can_be_moved():
    run_until(2)
    shutil.move("run", "elsewhere")
    assert torch.equal(run(folder="elsewhere").weights, run().weights)


def test_ckpt_path_starts_a_run_and_its_own_checkpoints_continue_it():
    unbroken = run(folder="old", saver=RunCheckpoint(every_n_train_steps=1, keep_last=9))
    run_until(3, ckpt_path="old/checkpoints/step_000001.ckpt")
    resumed = run(ckpt_path="old/checkpoints/step_000001.ckpt")
    assert len(resumed.metrics) == 2 and torch.equal(resumed.weights, unbroken.weights)
    with pytest.raises(UsageError, match="old holds a run that is at step 5"):
        run(folder="old", ckpt_path="old/checkpoints/step_000001.ckpt")
    assert len(names_in("old/checkpoints")) == 5


def test_without_the_callback_nothing_resumes_or_locks():
    run_until(2)
    plain = fit(sft(), uneven_chats(), steps=3, default_root_dir="run")
    fit(sft(), uneven_chats(), steps=1, default_root_dir="other")
    assert len(plain.metrics) == 3 and names_in(".") == ["run"]
