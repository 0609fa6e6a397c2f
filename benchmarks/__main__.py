"""Times litpost, tuned TRL and a plain Transformers loop side by side."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.limit import Limit
from benchmarks.workload import PAIRED, TURNS, Workload, as_pair, as_prompt, load_rows
from litpost.hardware import default_precision

# TRL has no PPO, and samples with `generate`, as the plain loop does.
TASKS = {
    "sft": ("litpost", "trl", "plain"),
    "dpo": ("litpost", "trl", "plain"),
    "reward": ("litpost", "trl", "plain"),
    "grpo": ("litpost", "trl", "plain"),
    "ppo": ("litpost", "plain"),
    "sampling": ("litpost", "litpost_lora", "plain"),
    "episodes": ("litpost", "plain"),
}
CONTENDERS = sorted({name for names in TASKS.values() for name in names})


@dataclass
class Record:
    """One contender's timed steps on one task, over all rounds."""

    rates: list[float] = field(default_factory=list)
    steps: list[tuple[Workload, int, list[int], float]] = field(default_factory=list)
    startups: list[float] = field(default_factory=list)
    peak_bytes: int = 0

    def share_of(self, limit: Limit) -> float:
        return statistics.median(limit.seconds(*work) / seconds for *work, seconds in self.steps)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--data", required=True, help="a JSON Lines file, or a data set on the Hub")
    parser.add_argument("--subset", help="of a Hub data set")
    parser.add_argument("--split", default="train", help="of a Hub data set")
    parser.add_argument(
        "--columns", nargs="*", default=[], metavar="OURS=THEIRS", help="as in prompt=question"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--rounds", type=int, default=2, help="processes for each contender, taken in turns")
    parser.add_argument("--steps", type=int, default=3, help="timed steps in each, after one to warm up")
    parser.add_argument("--rows", type=int, default=16, help="sequences in an SFT, DPO, reward or PPO step")
    parser.add_argument("--prompts", type=int, default=4, help="in a GRPO, sampling or episodes step")
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--trl-rows", type=int, default=4, help="in one of TRL's micro-batches")
    parser.add_argument("--plain-rows", type=int, default=4, help="in one of the plain loop's micro-batches")
    parser.add_argument("--fp32", action="store_true", help="even where the hardware has bf16")
    parser.add_argument("--seed", type=int, default=0, help="chooses the rows")
    return parser.parse_args()


def run(contender: str, workload: Workload, record: Record) -> None:
    with TemporaryDirectory() as folder:
        given, returned = Path(folder, "workload.json"), Path(folder, "result.json")
        given.write_text(json.dumps(asdict(workload)))
        launched = time.time()
        process = subprocess.run(
            [sys.executable, "-m", "benchmarks.contenders", contender, given, returned],
            env={"CUDA_VISIBLE_DEVICES": "0"} | os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"},
            capture_output=True,
            text=True,
        )
        if process.returncode:
            sys.exit(f"{contender} failed on {workload.task}:\n{process.stderr}")
        result = json.loads(returned.read_text())
    ends = result["ends"]
    for step in range(1, len(ends)):
        completions = result["completions"][step] if result["completions"] else []
        tokens = sum(completions) or sum(len(ids) for ids, _ in workload.encoded[step])
        seconds = ends[step] - ends[step - 1]
        record.rates.append(tokens / seconds)
        record.steps.append((workload, step, completions, seconds))
    record.startups.append(result["started"] - launched)
    record.peak_bytes = max(record.peak_bytes, result["peak_bytes"])


def as_table(records: dict[str, dict[str, Record]], limit: Limit) -> Table:
    table = Table("Task", "Contender", box=box.MARKDOWN)
    for name in ("Tokens/s", "Range", "litpost is", "Of the limit", "Peak GB", "Start-up s"):
        table.add_column(name, justify="right")
    for task, contenders in records.items():
        rates = {name: statistics.median(record.rates) for name, record in contenders.items()}
        for name, record in contenders.items():
            table.add_row(
                task,
                name,
                f"{rates[name]:.0f}",
                f"{min(record.rates):.0f}-{max(record.rates):.0f}",
                f"{rates['litpost'] / rates[name]:.2f}x" if "litpost" in rates and name != "litpost" else "",
                "" if task == "episodes" else f"{record.share_of(limit):.0%}",
                f"{record.peak_bytes / 1e9:.1f}",
                f"{statistics.median(record.startups):.0f}",
            )
    return table


def main() -> None:
    options = parse_options()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    bf16 = default_precision() == "bf16-mixed" and not options.fp32
    columns = dict(pair.split("=", 1) for pair in options.columns)
    rows = load_rows(options.data, options.subset, options.split, columns, options.seed)
    limit = Limit(options.model, device, bf16)

    records: dict[str, dict[str, Record]] = {}
    for task in options.tasks:
        group_size = 1 if task == "ppo" else options.group_size
        workload = Workload(task, options.model, device, bf16, group_size, options.max_new_tokens, 0)
        if task == "episodes":
            workload.max_new_tokens = max(options.max_new_tokens // TURNS, 1)
        if task == "sft":
            workload.fill(rows, options.steps + 1, options.rows)
        elif task in PAIRED:
            pairs = [as_pair(row, rows[index - 1]) for index, row in enumerate(rows)]
            workload.fill(pairs, options.steps + 1, options.rows // 2)
        else:
            size = options.rows if task == "ppo" else options.prompts
            workload.fill([as_prompt(row) for row in rows], options.steps + 1, size)
        records[task] = {name: Record() for name in TASKS[task] if name in options.contenders}
        for _ in range(options.rounds):
            for name, record in records[task].items():
                micro_batch_rows = options.trl_rows if name == "trl" else options.plain_rows
                limit.measure()
                run(name, replace(workload, micro_batch_rows=micro_batch_rows), record)
                latest = ", ".join(f"{rate:.0f}" for rate in record.rates[-options.steps :])
                print(f"{task}, {name}: {latest} tokens/s", file=sys.stderr, flush=True)

    hardware = torch.cuda.get_device_name() if device == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"{options.model} on {hardware}, {'bf16-mixed' if bf16 else 'fp32'}")
    print(
        f"Measured: {limit.flops / 1e9:.0f} GFLOP/s in matrix products, {limit.bandwidth / 1e9:.0f} GB/s read"
    )
    print(", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl")))
    Console(width=120).print(as_table(records, limit))


if __name__ == "__main__":
    main()
