import shlex
import subprocess
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from litpost.cli.preflight import UnstartedCLI
from litpost.cluster.job_script import Job, seconds_of

ROOT = Path(__file__).parents[2]


@pytest.fixture
def dry_run(litpost, config, capsys):
    def run(*arguments, config=config):
        litpost("submit", "--config", config, *arguments, "--dry-run")
        return capsys.readouterr().out

    return run


def embedded(script):
    return shlex.split(script[script.index("\nsrun ") :])[-1]


def test_the_script_asks_for_what_was_given_and_nothing_is_written(dry_run):
    before = set(Path().iterdir())
    script = dry_run(
        "--nodes", "2", "--gpus-per-node", "8", "--time", "4:00:00", "--partition", "big", "--account", "lab",
        "--directive", "mem=64G", "--directive=--exclusive", "--setup", "module load cuda",
        "--trainer.accelerator=auto", "--trainer.default_root_dir=null", "--model.lr", "0.5",
    )  # fmt: skip
    directives = {
        line.removeprefix("#SBATCH --") for line in script.splitlines() if line.startswith("#SBATCH")
    }
    assert directives >= {
        "nodes=2", "ntasks-per-node=8", "gpus-per-node=8", "time=4:00:00", "partition=big", "account=lab",
        "mem=64G", "exclusive", "requeue", "signal=USR1@600", "open-mode=append",
    }  # fmt: skip
    assert script.index("\nmodule load cuda\n") < script.index("\nsrun ")
    config = yaml.safe_load(embedded(script))
    assert config["trainer"] == {
        "max_steps": 2,
        "accelerator": "gpu",
        "default_root_dir": str(Path("runs/exp_001").absolute()),
    }
    assert config["model"]["init_args"]["lr"] == 0.5
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize(
    "path",
    sorted({*ROOT.glob("configs/**/*.yaml")} - {ROOT / "configs/memory/model.yaml"}),
    ids=lambda path: path.stem,
)
def test_the_script_holds_the_whole_config(path, dry_run):
    extra = [
        "--trainer.callbacks+=RunCheckpoint",
        "--trainer.callbacks.every_n_minutes=null",
        "--trainer.default_root_dir=/x",
    ]
    script = dry_run("--no-check-files", *extra, config=path)
    found, expected = (
        UnstartedCLI(["fit", "--config", *each]) for each in ([embedded(script)], [str(path), *extra])
    )
    assert found.dumped(skip_none=False) == expected.dumped(skip_none=False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model.group_sise=3"], "Did you mean 'group_size'"),
        (["--model.group_size=1"], "group_size must be at least 2"),
        (["--model.actor=./missing"], "Cannot load the actor './missing'"),
        (["--data.train=missing.jsonl"], "missing.jsonl does not exist"),
        (["--trainer.strategy=deepspeed"], "DeepSpeedStrategy is not supported"),
        (["--trainer.strategy=fsdp"], "FSDPStrategy is not supported"),
        (["--trainer.callbacks+=RunCheckpoint", "--trainer.callbacks.keep_last=0"], "keep_last must be"),
        (["--trainer.enable_checkpointing=false"], "a requeued job continues from its checkpoint"),
        (["--trainer.default_root_dir=s3://bucket"], "is a URL"),
        (["--data.chat_template_kwargs={api_key: hush}"], "api_key looks like a key or a token"),
        (["--trainer.precision=16-true"], "precision must be one of"),
        (["--ckpt_path=missing.ckpt"], "missing.ckpt does not exist"),
        (["--nodes=0"], "--nodes must be a whole number"),
        (["--gpus-per-node=2"], "cannot apply with accelerator: cpu"),
        (["--gpus-per-node=2", "--tasks-per-node=1"], "each GPU has one task"),
        (["--time=4h"], "--time must be"),
        (["--time=5", "--warning=300"], "--warning must be shorter"),
        (["--partition=a\nrm -rf x"], "must be one line"),
        (["--directive=nodes=3"], "cannot set nodes"),
        (["--directive=-N 3"], "long options"),
    ],
)
def test_a_mistake_is_found_before_the_queue(arguments, message, dry_run):
    with pytest.raises(SystemExit, match=message):
        dry_run(*arguments)


@pytest.mark.parametrize(
    ("time", "minutes"),
    [("90", 90), ("5:01", 6), ("4:00:00", 240), ("1-2", 1560), ("1-0:30", 1470), ("2-0:0:0", 2880)],
)
def test_times_are_read_as_slurm_reads_them(time, minutes):
    assert seconds_of(time) == 60 * minutes


@given(st.text(st.sampled_from("'\"\\$`();#&|\n !*é"), max_size=12))
def test_the_shell_passes_any_config_on_unchanged(text):
    script = Job(1, 1, setup=['srun() { printf %s "${@: -1}"; }']).script(Path("run"), text)
    assert subprocess.run(["bash"], input=script, capture_output=True, text=True).stdout == f"\n{text}"
