"""The command line on two real processes."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from litpost import UsageError
from litpost.cli.launchers import fit_to_launcher
from tests.processes import wait_until
from tests.runs import names_in

SLOW = """
import time
from pathlib import Path

def grade(completions, trainer_state):
    if trainer_state.global_step == 1 and not Path("interrupted").exists():
        Path("in a rollout").touch()
        while not Path("interrupted").exists():
            time.sleep(0.05)
    return [len(each) for each in completions]
"""


def test_ctrl_c_stops_two_ranks_and_torchrun_continues_them_sharded(config):
    Path("slow.py").write_text(SLOW)
    fit = ["-m", "litpost", "fit", "--config", config, "--model.graders+=slow.grade", "--trainer.max_steps=4"]
    options = {"env": os.environ | {"OMP_NUM_THREADS": "1"}, "text": True, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, *fit, "--trainer.devices=2"], process_group=0, **options) as first:
        wait_until(lambda: Path("in a rollout").exists() or first.poll() is not None)
        os.killpg(first.pid, signal.SIGINT)
        Path("interrupted").touch()
        said = first.communicate(timeout=120)[1]
    assert first.returncode == 75 and "Stopped by SIGINT after step 2" in said and "Traceback" not in said
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    second = subprocess.run(
        [sys.executable, *torchrun, *fit, "--trainer.strategy=fsdp2"], timeout=200, **options
    )
    assert second.returncode == 0 and "Continuing after step 2" in second.stderr, second.stderr
    assert names_in("out/checkpoints/step_000004.ckpt") == ["checkpoint.pt", "rank_0.pt", "rank_1.pt"]
    assert Path("out/export/model.safetensors").exists()


def test_the_trainer_takes_its_ranks_from_srun(monkeypatch):
    for name, value in {"NTASKS": "8", "NTASKS_PER_NODE": "4", "JOB_NAME": "mine"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    with pytest.raises(UsageError, match="only srun starts them"):
        fit_to_launcher("auto", 1)
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    assert fit_to_launcher("auto", 1) == {"devices": 4, "num_nodes": 2}
    with pytest.raises(UsageError, match="4 ranks on each of 2 nodes, but the config has devices: 8"):
        fit_to_launcher(8, 1)
