"""Every measurement that `benchmarks.publish` writes into the docs, for this machine's precision."""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

from benchmarks.tables import RESULTS
from litpost.hardware import default_precision

GSM8K = "--data {gsm8k} --columns prompt=question completion=answer"
ONCE = "--rounds 1 --steps 2"
SMALL = f"{ONCE} --rows 8 --prompts 2 --max-new-tokens 64"
TWO = "--contenders litpost plain"
ALL = "--tasks sft dpo kto reward grpo gspo ppo env_grpo"
STRONGEST = "--contenders litpost trl_with_our_allocator plain_with_our_allocator --trl-rows 2 --plain-rows 2"
RANKS = "--contenders two_ranks one_thread"
WITH_BF16 = [
    ("main", f"{GSM8K} --tasks sft --contenders litpost compiled trl plain plain_with_our_allocator"),
    ("main", f"{GSM8K} --tasks dpo reward sampling"),
    ("main", f"{GSM8K} {ONCE} --tasks kto grpo ppo"),
    ("main", f"{GSM8K} --rounds 1 --steps 1 --tasks gspo episodes env_grpo"),
    ("long prompts", f"{GSM8K} {ONCE} {TWO} --tasks dpo --rows 8 --prompt-tokens 540"),
    ("long prompts", f"{GSM8K} {SMALL} {TWO} --tasks grpo --prompt-tokens 256"),
    ("ranks", f"{GSM8K} --rounds 1 {RANKS} --tasks sft"),
    ("ranks", f"{GSM8K} {ONCE} --max-new-tokens 64 {RANKS} --tasks grpo"),
    ("ten times", f"{GSM8K} --rounds 1 --steps 1 --tasks sft --rows 160 --contenders litpost"),
    ("OpenAssistant", f"--data {{chats}} {SMALL} {TWO} --tasks sft"),
    ("OpenAssistant", f"--data {{pairs}} {SMALL} {TWO} --tasks dpo grpo"),
    (
        "SmolLM2-360M",
        f"{GSM8K} {SMALL} {TWO} --tasks sft dpo grpo --model HuggingFaceTB/SmolLM2-360M-Instruct",
    ),
    ("distilgpt2", f"{GSM8K} {SMALL} {TWO} --tasks sft dpo grpo --model distilbert/distilgpt2"),
    ("LoRA", f"{GSM8K} {SMALL} {ALL} --lora --contenders litpost litpost_cli plain"),
    ("full", f"{GSM8K} {SMALL} {ALL} --contenders litpost litpost_cli"),
    ("chores", GSM8K),
]
WITHOUT_BF16 = [
    ("fp32", f"{GSM8K} {SMALL} {STRONGEST} --tasks sft dpo kto reward grpo ppo env_grpo sampling"),
    ("fp32 ranks", f"{GSM8K} {SMALL} --steps 1 {RANKS} --tasks dpo kto reward gspo ppo env_grpo"),
]


def main() -> None:
    # The docs label each table with a precision, and the runs take this machine's.
    runs = WITH_BF16 if default_precision() == "bf16-mixed" else WITHOUT_BF16
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", required=True, help="its training split")
    parser.add_argument("--chats", required=True, help="OpenAssistant's conversations, as messages")
    parser.add_argument("--pairs", required=True, help="its best and worst replies, as chosen and rejected")
    parser.add_argument("--only", nargs="+", choices=dict(runs), default=list(dict(runs)))
    parser.add_argument("--save", type=Path, default=RESULTS, help="later results there replace earlier ones")
    options = parser.parse_args()
    for name, line in (each for each in runs if each[0] in options.only):
        command = ["benchmarks.chores"] if name == "chores" else ["benchmarks", f"--name={name}"]
        arguments = [each.format(**vars(options)) for each in shlex.split(line)]
        subprocess.run([sys.executable, "-m", *command, *arguments, f"--save={options.save}"], check=True)


if __name__ == "__main__":
    main()
