"""On a real Slurm cluster of two nodes, on this machine."""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
import yaml

from tests.processes import wait_until

HAS_SLURM = os.geteuid() == 0 and shutil.which("slurmctld", path="/usr/sbin:/usr/bin")
pytestmark = pytest.mark.skipif(
    not HAS_SLURM and "REQUIRE_SLURM" not in os.environ, reason="needs root and Slurm's daemons"
)

GRADER = """
import os, time
from pathlib import Path

def grade(completion_ids, trainer_state):
    if trainer_state.global_step == 2 and os.environ.get("SLURM_PROCID") == "1":
        Path("in a rollout").write_text(os.environ["GREETING"])
        while not Path("signalled").exists():  # The other node waits in a collective.
            time.sleep(0.05)
    return [sum(ids) % 7 for ids in completion_ids]
"""


@pytest.fixture
def slurm(monkeypatch):
    script = Path(__file__).with_name("local-slurm")
    with TemporaryDirectory() as state:
        Path(state).chmod(0o755)
        monkeypatch.setenv("LOCAL_SLURM_DIR", f"{state}/slurm")
        subprocess.run([script, "start"], check=True)
        monkeypatch.setenv("PATH", f"{state}/slurm/bin", prepend=os.pathsep)
        yield
        subprocess.run([script, "stop"], check=True)


def output(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_submitted_job_is_signalled_requeues_itself_and_ends_as_if_unbroken(
    slurm, model_folder, monkeypatch
):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    Path("grader.py").write_text(GRADER)
    Path("rows.jsonl").write_text("".join(f'{{"prompt": "Task {number}"}}\n' for number in range(5)))
    options = {
        "actor": model_folder,
        "graders": ["grader.grade"],
        "max_new_tokens": 6,
        "lr": 1e-2,
        "kl_beta": 0.1,
    }
    config = {
        "trainer": {"max_steps": 6, "accelerator": "cpu"},
        "model": {"class_path": "GRPO", "init_args": options},
        "data": {"train": "rows.jsonl", "batch_size": 2},
    }
    Path("grpo.yaml").write_text(yaml.safe_dump(config))
    litpost = [sys.executable, "-m", "litpost"]
    output(
        *litpost, "fit", "--config=grpo.yaml", "--trainer.devices=2", "--trainer.default_root_dir=unbroken"
    )

    folder, comment = Path("""it's "50%j" $(touch hacked) #1"""), 'a "b" \\ #c $HOME'
    submitted = output(
        *litpost, "submit", "--config=grpo.yaml", f"--trainer.default_root_dir={folder}", "--nodes=2",
        "--time=60", "--partition=debug",
        f"--directive=comment={comment}", "--setup=export GREETING=hello",
    )  # fmt: skip
    Path("grpo.yaml").unlink()
    [job] = re.findall(r"Submitted job (\d+)", submitted)
    log = folder / f"slurm-{job}.out"

    def is_over():
        return not output("squeue", "--noheader", f"--jobs={job}")

    wait_until(lambda: Path("in a rollout").exists() or is_over(), 200)
    assert not is_over(), log.read_text()
    output("scancel", "--signal=USR1", job)
    time.sleep(1)
    Path("signalled").touch()
    wait_until(is_over, 300)

    shown, text = output("scontrol", "show", "job", job), log.read_text()
    for fact in ("JobState=COMPLETED", "Restarts=1", "NumNodes=2", f"Comment={comment}"):
        assert fact in shown, text
    assert "Stopped by SIGUSR1 after step 3" in text and "Continuing after step 3" in text
    assert "Traceback" not in text and not Path("hacked").exists()
    assert Path("in a rollout").read_text() == "hello"
    found, expected = (
        torch.load(each / "checkpoints/step_000006.ckpt") for each in (folder, Path("unbroken"))
    )
    torch.testing.assert_close(found["state_dict"], expected["state_dict"], atol=0, rtol=0)
    assert (folder / "export/model.safetensors").exists()
