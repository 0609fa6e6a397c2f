"""The CUDA tests and the benchmark, on models built from configs, with no network: python -m benchmarks.cuda

Weights and rows are random, so every completion runs to its limit. Cases come in order of importance, and
those that the time does not reach are named. TRL takes part if it is installed, without vLLM.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast

from litpost.data.templates import CHATML_TOKENS, template_named
from litpost.hardware import default_device

# Qwen 2.5's vocabulary, width, MLP width, layers, heads and key heads. The models are Llamas of those
# sizes, because Transformers would replace a Qwen's tokenizer.
SHAPES = {
    "0.5B": (151936, 896, 4864, 24, 14, 2),
    "1.5B": (151936, 1536, 8960, 28, 12, 2),
    "7B": (152064, 3584, 18944, 28, 28, 4),
    "tiny": (500, 32, 64, 2, 4, 2),
}
CASES = [
    ("1.5B", "sft"),
    ("0.5B", "grpo"),
    ("7B", "sft --lora --trl-rows 4 --plain-rows 4"),
    ("1.5B", "dpo"),
    ("1.5B", "sft --contenders compiled"),
    ("0.5B", "reward"),
]
SIZES = "--rounds 1 --steps 2 --rows 64 --prompts 8 --max-new-tokens 128 --trl-rows 8 --plain-rows 8"
TESTS = [
    "algorithms/test_cuda.py",
    "algorithms/test_waiting.py",
    "models/test_compiling.py",
    "models/test_flash_attention.py",
    "models/test_language_model.py",
    "sampling",
]


def write_model(name: str, folder: Path) -> None:
    fields = (
        "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    )
    shape = dict(zip(fields.split(), SHAPES[name], strict=True))
    words = [*CHATML_TOKENS, "?", *(f"w{index}" for index in range(shape["vocab_size"] - 3))]
    backend = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(words)}, "?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(list(CHATML_TOKENS))
    ends = dict.fromkeys(("eos_token", "pad_token"), CHATML_TOKENS[1])
    PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template_named("chatml"), **ends
    ).save_pretrained(folder)
    config = LlamaConfig(
        **shape,
        max_position_embeddings=8192,
        tie_word_embeddings=name != "7B",
        eos_token_id=1,
        pad_token_id=1,
    )
    with default_device():
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()
    if AutoTokenizer.from_pretrained(folder)("w0 w1", add_special_tokens=False).input_ids != [3, 4]:
        sys.exit("The tokenizer did not load as it was saved.")


def write_rows(path: Path) -> None:
    """About as long and as uneven as chat data."""
    rng = np.random.default_rng(0)

    def text(typical: int) -> str:
        return " ".join(
            f"w{each}" for each in rng.integers(400, size=1 + int(typical * rng.uniform(0.3, 1.7)))
        )

    path.write_text(
        "".join(f"{json.dumps({'prompt': text(100), 'completion': text(250)})}\n" for _ in range(256))
    )


def outcome(arguments: list[str], deadline: float) -> str:
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    with subprocess.Popen([sys.executable, "-m", *arguments], env=offline, process_group=0) as process:
        try:
            return "FAILED" if process.wait(deadline - time.monotonic()) else "done"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--rehearse", action="store_true", help="one tiny model and no tests, on any device")
    options, others = parser.parse_known_args()
    if not (options.rehearse or torch.cuda.is_available()):
        sys.exit("There is no CUDA device. --rehearse runs without one.")
    deadline, outcomes = time.monotonic() + 60 * options.minutes, {}
    if not options.rehearse:
        tests = [str(Path(__file__).parents[1] / "tests" / each) for each in TESTS]
        outcomes["tests"] = outcome(["pytest", "-q", "-n", "4", "-k", "cuda", *tests], deadline)
    contenders = ["litpost", *(["trl"] if find_spec("trl") else []), "plain"]
    with TemporaryDirectory() as folder:
        write_rows(rows := Path(folder, "rows.jsonl"))
        for name, task in [("tiny", "grpo --lora")] if options.rehearse else CASES:
            if time.monotonic() > deadline - 60:  # Writing a model cannot be cut short.
                outcomes[f"{name} {task}"] = "out of time"
                continue
            if not (model := Path(folder, name)).exists():
                write_model(name, model)
            given = [f"--data={rows}", f"--model={model}", "--contenders", *contenders]
            given += f"{SIZES} --tasks {task}".split()
            outcomes[f"{name} {task}"] = outcome(["benchmarks", *given, *others], deadline)
    print(*(f"{name}: {each}" for name, each in outcomes.items()), sep="\n")
    # The tests and the first case have to fit.
    sys.exit("FAILED" in outcomes.values() or "out of time" in list(outcomes.values())[:2])


if __name__ == "__main__":
    main()
