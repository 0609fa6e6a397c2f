"""`litpost submit`."""

import argparse
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from litpost.cluster.job_script import Job
from litpost.errors import UsageError, require


def run(arguments: list[str]) -> None:
    options, fit_arguments = _parser().parse_known_args(arguments[1:])
    require(
        options.dry_run or shutil.which("sbatch"), "There is no sbatch here. --dry-run prints the script."
    )

    import yaml

    from litpost.checkpoints.run_folder import next_free
    from litpost.cli.launchers import device_count
    from litpost.cli.preflight import checked_config

    config = checked_config(fit_arguments, options.check_files)
    trainer = config.setdefault("trainer", {})
    devices = device_count(trainer.pop("devices", None)) or 1
    job = Job(
        nodes=_first_given(options.nodes, trainer.pop("num_nodes", 1)),
        tasks_per_node=_first_given(options.tasks_per_node, options.gpus_per_node, devices),
        **{name: getattr(options, name) for name in _PASSED_ON},
    )
    if job.gpus_per_node:
        require(trainer.get("accelerator") != "cpu", "--gpus-per-node cannot apply with accelerator: cpu.")
        trainer["accelerator"] = "gpu"  # Not a silent fall back to the CPU.

    def script_for(folder: Path) -> str:
        trainer["default_root_dir"] = str(folder.absolute())
        return job.script(folder, yaml.safe_dump(config, sort_keys=False))

    named = trainer.get("default_root_dir")
    folder = Path(named).expanduser() if named else next_free(create=False)
    script = script_for(folder)
    if options.dry_run:
        print(script, end="")
        return
    if not named:
        script = script_for(folder := next_free())
    number = _queue(script, folder)
    print(f"Submitted job {number}. Its run folder is {folder}")


_PASSED_ON = (
    "gpus_per_node",
    "cpus_per_task",
    "time",
    "warning",
    "partition",
    "account",
    "directives",
    "setup",
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="litpost submit",
        usage="%(prog)s --config FILE [options] [options of litpost fit]",
        description="Check a config, and queue its fit on Slurm. The job requeues itself until it is done.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--nodes", type=int, metavar="N", help="default: the config's trainer.num_nodes")
    add("--gpus-per-node", type=int, metavar="N", help="with one task for each")
    add("--tasks-per-node", type=int, metavar="N", help="default: the GPUs, else trainer.devices, else 1")
    add("--cpus-per-task", type=int, metavar="N")
    add("--time", help="the limit of each turn on the cluster, as in 4:00:00")
    add(
        "--warning", type=int, metavar="SECONDS", help="how long before it to save and requeue (default: 600)"
    )
    add("--partition")
    add("--account")
    add("--directive", action="append", default=[], dest="directives", metavar="OPTION",
        help="another option of sbatch, as in mem=64G; may be repeated")  # fmt: skip
    add("--setup", action="append", default=[], metavar="LINE",
        help="a line of shell to run first, as in 'module load cuda'; may be repeated")  # fmt: skip
    add("--no-check-files", action="store_false", dest="check_files",
        help="the models or data do not exist here, or not yet")  # fmt: skip
    add("--dry-run", action="store_true", help="print the script and queue nothing")
    return parser


def _first_given(*values: int | None) -> int:
    return next(value for value in values if value is not None)


def _queue(script: str, folder: Path) -> str:
    try:
        folder.mkdir(parents=True, exist_ok=True)  # Slurm does not make the folder of a log.
    except OSError as error:
        raise UsageError(f"Cannot create the run folder {folder}: {error.strerror}.") from error
    result = subprocess.run(["sbatch", "--parsable"], input=script, capture_output=True, text=True)
    if not result.stdout.strip():
        with suppress(OSError):
            folder.rmdir()
        raise UsageError(f"Slurm refused the job: {result.stderr.strip()}")
    number = result.stdout.split()[-1].partition(";")[0]
    (folder / f"slurm-{number}.sh").write_text(script, encoding="utf-8")
    return number
