"""Times litpost, tuned TRL and a plain Transformers loop side by side."""

import argparse
import sys
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import workload as work
from benchmarks.limit import Limit
from benchmarks.tables import every_contender, save
from benchmarks.timing import CONTENDERS, ContenderError, Record
from litpost.data.templates import template_named
from litpost.hardware import default_precision

TRAINING = ("sft", "dpo", "kto", "reward", "grpo", "gspo", "ppo", "env_grpo")
TASKS = (*TRAINING, "sampling", "episodes")


def takes_part(contender: str, task: str) -> bool:
    """TRL has no PPO, answers only tool calls in an episode, and samples as the plain loop does."""
    if CONTENDERS[contender].module == "trl":
        return task in TRAINING and task not in ("ppo", "env_grpo")
    return task in TRAINING or contender not in ("litpost_cli", "compiled", "two_ranks")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--data", required=True, help="a file, or a data set on the Hub")
    add("--subset", help="of a Hub data set")
    add("--split", default="train", help="of a Hub data set")
    add("--columns", nargs="*", default=[], metavar="OURS=THEIRS", help="as in prompt=question")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--lora", action="store_true", help="rank 16, on every linear layer")
    add("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    add("--contenders", nargs="+", choices=CONTENDERS, default=["litpost", "trl", "plain"])
    add("--rounds", type=int, default=2, help="processes for each contender, taken in turns")
    add("--steps", type=int, default=3, help="timed steps in each, after one to warm up")
    add("--rows", type=int, default=16, help="sequences in an SFT, DPO, KTO, reward or PPO step")
    add("--prompts", type=int, default=4, help="in a step of the other tasks")
    add("--group-size", type=int, default=8)
    add("--max-new-tokens", type=int, default=256, help="in a completion, or in an episode's four turns")
    add("--prompt-tokens", type=int, help="lengthen each prompt to this, with other rows' prompts")
    add("--trl-rows", type=int, default=4, help="in one of TRL's micro-batches")
    add("--plain-rows", type=int, default=4, help="in one of the plain loop's micro-batches")
    add("--fp32", action="store_true", help="even where the hardware has bf16")
    add("--seed", type=int, default=0, help="chooses the rows")
    add("--save", type=Path, help="add the results to this JSON Lines file")
    add("--name", default="", help="of these settings, in that file")
    return parser.parse_args()


def with_template(model: str, folder: str) -> str:
    """A base model gets one, in a copy, so that every contender reads the same tokens."""
    if (tokenizer := AutoTokenizer.from_pretrained(model)).chat_template:
        return model
    tokenizer.chat_template = template_named("plain")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.save_pretrained(folder)
    AutoModelForCausalLM.from_pretrained(model).save_pretrained(folder)
    return folder


def filled(empty: work.Workload, rows: list[dict], options: argparse.Namespace) -> work.Workload:
    task, size = empty.task, options.rows
    if task in work.PAIRED:
        rows, size = [work.as_pair(row, rows[index - 1]) for index, row in enumerate(rows)], size // 2
    elif task == "kto":
        rows = [work.as_feedback(row, index) for index, row in enumerate(rows)]
    elif task != "sft":
        rows, size = [work.as_prompt(row) for row in rows], size if task == "ppo" else options.prompts
    empty.fill(rows, options.steps + 1, size)
    return empty


def machine(limit: Limit, device: str, bf16: bool) -> str:
    hardware = torch.cuda.get_device_name() if device == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    parts = [hardware, "bf16-mixed" if bf16 else "fp32", f"{limit.flops / 1e9:.0f} GFLOP/s"]
    parts.append(f"{limit.bandwidth / 1e9:.0f} GB/s")
    for name in ("torch", "transformers", "trl"):
        with suppress(PackageNotFoundError):
            parts.append(f"{name} {version(name)}")
    return ", ".join(parts)


def main(options: argparse.Namespace, model: str) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    bf16 = default_precision() == "bf16-mixed" and not options.fp32
    columns = dict(pair.split("=", 1) for pair in options.columns)
    rows = work.load_rows(options.data, options.subset, options.split, columns, options.seed)
    if options.prompt_tokens:
        rows = work.with_long_prompts(rows, model, options.prompt_tokens)
    limit, results, failures = Limit(model, device, bf16), [], []
    for task in options.tasks:
        group_size = 1 if task == "ppo" else options.group_size
        tokens = max(options.max_new_tokens // (work.TURNS if task in work.IN_TURNS else 1), 1)
        empty = work.Workload(task, model, device, bf16, group_size, tokens, options.plain_rows, options.lora)
        workload = filled(empty, rows, options)
        for_trl = replace(workload, micro_batch_rows=options.trl_rows)
        records = [
            Record(name, for_trl if CONTENDERS[name].module == "trl" else workload)
            for name in options.contenders
            if takes_part(name, task)
        ]
        for record in records * options.rounds:
            limit.measure()
            try:
                record.run()
            except ContenderError as error:  # One that runs out of memory must not cost the others' results.
                failures.append(str(error))
                continue
            latest = ", ".join(f"{rate:.0f}" for rate in record.rates[-options.steps :])
            print(f"{task}, {record.contender}: {latest} tokens/s", file=sys.stderr, flush=True)
        found = [{"name": options.name} | record.summary(limit) for record in records if record.rates]
        save([each | {"machine": machine(limit, device, bf16)} for each in found], options.save)
        results += found
    print(f"{options.model} on {machine(limit, device, bf16)}\n\n{every_contender(results)}")
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    with TemporaryDirectory() as copy:
        main(given := parse_options(), with_template(given.model, copy))
