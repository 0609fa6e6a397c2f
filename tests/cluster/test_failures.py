"""An error on one rank ends them all."""

import os
import signal
import time
from pathlib import Path

import pytest
from lightning.pytorch.strategies import ModelParallelStrategy

from tests.processes import exit_codes, log_of, started, wait_until
from tests.runs import AtStep
from tests.support import fit, grpo, low_ids, prompts


def fail_in_a_rollout(culprit, how, other_is_busy, sharded):
    def grade(completion_ids, trainer_state):
        time.sleep(3600 * other_is_busy * trainer_state.global_step)
        return low_ids(completion_ids)

    def fail(trainer):
        if trainer.global_rank == culprit:
            print("failing", flush=True)
            if how == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ValueError("the judge is \x1b[2Jdown")

    fit(
        grpo(graders=[grade]),
        prompts(),
        callbacks=[AtStep(1, fail)],
        strategy=ModelParallelStrategy() if sharded else "ddp",
        devices=2,
    )


def ends_of(culprit, *arguments):
    with started(fail_in_a_rollout, culprit, *arguments, ranks=2) as processes:
        wait_until(lambda: Path(f"rank{culprit}.log").exists() and "failing" in log_of(culprit))
        return exit_codes(processes, 30)


@pytest.mark.parametrize(
    ("culprit", "other_is_busy", "sharded"),
    [(1, False, False), (0, False, True), (1, True, True), (0, True, False)],
)
def test_every_rank_ends_promptly_with_the_first_error(culprit, other_is_busy, sharded):
    assert ends_of(culprit, "raises", other_is_busy, sharded) == [1, 1]
    assert "ValueError: the judge is" in log_of(culprit)
    other = log_of(1 - culprit)
    assert f"Rank {culprit} failed" in other and "the judge is \\x1b[2Jdown" in other
    assert "Connection closed" not in other and "Connection reset" not in other


def test_no_rank_outlives_the_first():
    assert ends_of(0, "killed", True, False) == [-signal.SIGKILL, 1]
    assert "Rank 0 has died" in log_of(1)
