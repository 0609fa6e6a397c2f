"""A rank that has done its work ends with its own status, however late gloo's threads are."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.processes import variables_of

PROGRAM = """
import os, signal, sys
from pathlib import Path
from lightning.pytorch.strategies import ModelParallelStrategy
from litpost.callbacks import RunCheckpoint
from tests.runs import AtStep
from tests.support import fit, grpo, prompts

def delay_gloo(trainer):
    cores = sorted(os.sched_getaffinity(0))
    threads = list(Path("/proc/self/task").iterdir())
    late = [each for each in threads if (each / "comm").read_text().startswith("pt_gloo")]
    assert late
    for thread in threads:
        os.sched_setaffinity(int(thread.name), [cores[trainer.global_rank % len(cores)]])
    for thread in late:
        os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
    sys.setswitchinterval(10)
    if "stopped" in sys.argv:
        signal.raise_signal(signal.SIGTERM)

callbacks = [AtStep(2, delay_gloo)]
options = {"strategy": ModelParallelStrategy(), "devices": 2, "steps": 2}
if "stopped" in sys.argv:
    callbacks.append(RunCheckpoint())
    options |= {"strategy": "ddp", "steps": 4, "enable_checkpointing": True, "default_root_dir": "run"}
fit(grpo(), prompts(), callbacks=callbacks, **options)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It schedules threads as Linux does.")
@pytest.mark.parametrize(("ending", "statuses"), [("finished", [0, 0]), ("stopped", [75, 0])])
def test_no_rank_aborts_while_python_shuts_down(ending, statuses):
    shared = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
    ranks = [
        subprocess.Popen([sys.executable, "-c", PROGRAM, ending], env=shared | own) for own in variables_of(2)
    ]
    try:
        assert [each.wait(300) for each in ranks] == statuses
    finally:
        for each in ranks:
            each.kill()
