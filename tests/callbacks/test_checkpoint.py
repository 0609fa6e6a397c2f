"""When RunCheckpoint saves, what it keeps, and how it stops."""

import os
import signal
from pathlib import Path

import lightning as L
import numpy as np
import psutil
import pytest
import torch

from litpost import ChatData, RunStopped, UsageError
from litpost.callbacks import RunCheckpoint
from tests.processes import started, wait_until
from tests.runs import AtStep, Scripted, names_in, run, run_until
from tests.support import low_ids, uneven_chats


def steps_in(folder):
    return [int(path.stem[5:]) for path in sorted(Path(folder).glob("*.ckpt"))]


@pytest.mark.parametrize(
    ("options", "saved"),
    [
        ({}, [10]),
        ({"every_n_train_steps": 4, "keep_last": 9}, [4, 8, 10]),
        ({"every_fraction": 0.25, "keep_last": 9}, [3, 5, 8, 10]),
        ({"every_fraction": 0.3, "keep_last": 9}, [3, 6, 9, 10]),
        ({"every_n_minutes": 1e-9}, [9, 10]),
        ({"every_n_train_steps": 3, "keep_last": 1}, [10]),
    ],
)
def test_it_saves_by_steps_fraction_or_time_and_at_the_end(options, saved):
    run(steps=10, saver=RunCheckpoint(**options))
    assert names_in("run/checkpoints") == [f"step_{step:06}.ckpt" for step in saved]


def test_the_best_are_kept_apart_from_the_latest_across_a_resume():
    def settings():
        saver = RunCheckpoint(every_n_train_steps=1, keep_last=1, monitor="val/reward", save_top_k=2)
        data = {"validation": uneven_chats(2)}
        return {"steps": 7, "saver": saver, "callbacks": [Scripted()], "data": data, "val_check_interval": 1}

    run_until(3, **settings())
    assert steps_in("run/checkpoints/best") == [1, 2]
    module = run(**settings()).module
    assert (steps_in("run/checkpoints"), steps_in("run/checkpoints/best")) == ([7], [2, 4])
    trainer = module.trainer
    assert trainer.checkpoint_callback.best_model_score == pytest.approx(0.9)
    trainer.callbacks = [trainer.checkpoint_callback]
    for name, path in (("best", "best/step_000004.ckpt"), ("last", "step_000007.ckpt")):
        trainer.validate(module, ChatData(validation=uneven_chats(2)), ckpt_path=name, verbose=False)
        saved = torch.load(f"run/checkpoints/{path}")["state_dict"]
        assert torch.equal(module.actor.lm_head.weight, saved["actor.lm_head.weight"])


def test_a_training_metric_is_judged_at_each_save():
    losses = run(saver=RunCheckpoint(every_n_train_steps=1, monitor="train/loss", mode="max")).series(
        "train/loss"
    )
    assert steps_in("run/checkpoints/best") == [np.argmax(losses) + 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every_n_train_steps": 0}, "every_n_train_steps must be"),
        ({"every_fraction": 2}, "every_fraction must be"),
        ({"keep_last": 0}, "keep_last must be"),
        ({"save_top_k": 3}, "cannot apply without monitor"),
        ({"monitor": "val/kl"}, "set mode to min or max"),
        ({"monitor": "val/loss"}, "there is no validation data"),
        ({"monitor": "train/reward"}, "There is no metric 'train/reward' to monitor. There are: train/acc"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(UsageError, match=message):
        run(saver=RunCheckpoint(**options))


def test_state_that_could_be_saved_but_not_loaded_is_refused_before_training():
    class Careless(L.Callback):
        def state_dict(self):
            return {"where": Path()}

    with pytest.raises(UsageError, match=r"has pathlib\..*Path"):
        run(callbacks=[Careless(), AtStep(1, pytest.fail)])


class InBackward(L.Callback):
    def __init__(self, action):
        self.action = action

    def on_before_backward(self, trainer, *_):
        self.action(trainer.global_step)


@pytest.mark.parametrize("phase", ["rollout", "backward"])
@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGINT"])
def test_a_signal_within_a_step_saves_after_it(name, phase):
    number, sent = signal.Signals[name], []

    def send(now, step):
        if (now, step) == (phase, 2) and not sent:
            sent.append(os.kill(os.getpid(), number))

    def grade(completion_ids, trainer_state):
        send("rollout", trainer_state.global_step)
        return low_ids(completion_ids)

    handler, options = signal.getsignal(number), {"graders": [grade]}
    with pytest.raises(RunStopped) as stopped:
        run("grpo", options=options, callbacks=[InBackward(lambda step: send("backward", step))])
    assert (stopped.value.code, steps_in("run/checkpoints")) == (75, [3])
    assert signal.getsignal(number) is handler
    assert torch.equal(run("grpo", options=options).weights, run("grpo", "unbroken", options=options).weights)


def test_a_second_ctrl_c_quits_without_saving():
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit) as stopped:
        run(callbacks=[AtStep(2, lambda _: [signal.raise_signal(signal.SIGINT) for _ in range(2)])])
    signal.signal(signal.SIGINT, handler)  # Lightning leaves it ignored.
    assert stopped.value.code == 1 and steps_in("run/checkpoints") == []


def test_a_warning_during_start_up_still_allows_one_step():
    class Early(L.Callback):
        def on_fit_start(self, *_):
            signal.raise_signal(signal.SIGUSR1)

    with pytest.raises(RunStopped):
        run(callbacks=[Early()])
    assert steps_in("run/checkpoints") == [1]


def test_the_exit_file_is_removed_once_obeyed():
    run_until(2)
    assert not Path("run/GRACEFUL_EXIT").exists() and steps_in("run/checkpoints") == [2]


def test_an_unnamed_run_takes_the_next_free_number(monkeypatch):
    Path("runs/exp_007").mkdir(parents=True)
    assert [len(run(folder=None, steps=1).metrics) for _ in range(2)] == [1, 1]
    assert names_in("runs") == ["exp_007", "exp_008", "exp_009"]


def test_a_requeued_job_finds_the_folder_that_it_was_given(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    run_until(2, folder=None)
    monkeypatch.setenv("SLURM_JOB_ID", "17")
    run_until(1, folder=None)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert len(run(folder=None).metrics) == 3 and steps_in("runs/exp_001/checkpoints") == [2, 5]


def test_a_url_is_refused():
    with pytest.raises(UsageError, match="memory://run is a URL"):
        run(folder="memory://run")


def hold_the_folder():
    def linger(_):
        if os.fork() == 0:  # As a grader's pool of workers would, it outlives the job.
            Path("worker").write_text(str(os.getpid()))
        signal.pause()

    run(callbacks=[AtStep(1, linger)])


def test_two_jobs_cannot_write_one_folder_and_the_lock_dies_with_its_process():
    with started(hold_the_folder) as [job]:
        wait_until(lambda: Path("worker").exists() and Path("worker").read_text())
        try:
            with pytest.raises(UsageError, match=rf"Another job is writing run \(process {job.pid} on"):
                run()
            job.kill()
            wait_until(lambda: not psutil.pid_exists(job.pid))
            assert len(run().metrics) == 5
        finally:
            os.kill(int(Path("worker").read_text()), signal.SIGKILL)
