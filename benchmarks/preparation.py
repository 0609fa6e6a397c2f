"""Time and memory to tokenise a large file, beside TRL: python -m benchmarks.preparation --data FILE

The file's rows are repeated, each with a number of its own, up to the size asked for.
"""

import argparse
import json
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread

import psutil

from benchmarks.workload import load_rows


def with_litpost(model: str, path: Path):
    from litpost import SFT, ChatData

    module = SFT(model)
    return lambda: ChatData(path, cache_dir=path.parent / "litpost").prepare_for(module, ["train"])


def with_trl(model: str, path: Path):
    from datasets import load_dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    loaded, tokenizer = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    cores = len(os.sched_getaffinity(0))
    config = SFTConfig(
        str(path.parent / "trl"), use_cpu=True, bf16=False, dataset_num_proc=cores, report_to="none"
    )

    def prepare():
        rows = load_dataset("json", data_files=str(path), split="train", cache_dir=str(path.parent / "trl"))
        SFTTrainer(loaded, config, train_dataset=rows, processing_class=tokenizer)

    return prepare


def measure(contender, model: str, path: Path) -> tuple[float, float]:
    """Seconds, and the most MB that it added, its workers included and mapped files left out."""
    prepare, process, sizes = contender(model, path), psutil.Process(), []

    def own_bytes(each: psutil.Process) -> int:
        lines = Path(f"/proc/{each.pid}/smaps_rollup").read_text().splitlines()
        return next((1024 * int(line.split()[1]) for line in lines if line.startswith("Pss_Anon")), 0)

    def watch() -> None:
        while True:
            with suppress(OSError, psutil.Error):
                sizes.append(sum(map(own_bytes, [process, *process.children(recursive=True)])))
            time.sleep(2)

    sizes.append(own_bytes(process))
    Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    prepare()
    return time.perf_counter() - started, (max(sizes) - sizes[0]) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="rows with a prompt and a completion, as text")
    parser.add_argument("--columns", nargs="*", default=[], metavar="OURS=THEIRS")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--without-trl", action="store_true")
    options = parser.parse_args()
    rows = load_rows(options.data, None, "train", dict(each.split("=") for each in options.columns), 0)
    with TemporaryDirectory() as folder:
        with (path := Path(folder, "rows.jsonl")).open("w", encoding="utf-8") as file:
            for number, row in enumerate(islice(cycle(rows), options.rows)):
                prompt = [{"role": "user", "content": f"{number}. {row['prompt']}"}]
                print(
                    json.dumps(
                        {
                            "prompt": prompt,
                            "completion": [{"role": "assistant", "content": row["completion"]}],
                        }
                    ),
                    file=file,
                )
        runs = [("litpost", with_litpost), ("litpost, from the cache", with_litpost), ("TRL", with_trl)]
        for name, contender in runs[: 2 if options.without_trl else 3]:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds, megabytes = pool.submit(measure, contender, options.model, path).result()
            print(f"{options.rows:,} rows, {name}: {seconds:.1f} s, {megabytes:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
