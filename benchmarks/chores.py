"""What a run spends outside its steps: python -m benchmarks.chores --data FILE"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import lightning as L

from benchmarks.tables import save
from benchmarks.workload import load_rows
from litpost import SFT, ChatData
from litpost.callbacks import RunCheckpoint
from litpost.hardware import default_precision


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return round(time.perf_counter() - started, 2)


class Start(L.Callback):
    def on_train_start(self, *_: object) -> None:
        self.at = time.perf_counter()


def measure(model: str, rows: list[dict], lora: bool, folder: str) -> dict[str, float]:
    def fitted(steps: int) -> tuple[L.Trainer, SFT, float]:
        quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
        callbacks = [RunCheckpoint(), start := Start()]
        trainer = L.Trainer(
            max_steps=steps,
            devices=1,
            precision=default_precision(),
            default_root_dir=folder,
            callbacks=callbacks,
            **quiet,
        )
        module, began = SFT(model, lora=lora), time.perf_counter()
        trainer.fit(module, ChatData(rows[:8], batch_size=4))
        return trainer, module, start.at - began

    fresh = fitted(1)[2]
    trainer, module, resumed = fitted(2)
    return {
        "Save a checkpoint": seconds(lambda: trainer.save_checkpoint(Path(folder, "extra.ckpt"))),
        "Resume, beyond a fresh start": round(resumed - fresh, 2),
        "Export": seconds(lambda: module.export(Path(folder, "model"))),
        "Validate on 64 rows": seconds(
            lambda: trainer.validate(module, ChatData(validation=rows[8:72]), verbose=False)
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--columns", nargs="*", default=[], metavar="OURS=THEIRS")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--save", type=Path, help="add the results to this JSON Lines file")
    options = parser.parse_args()
    rows = load_rows(options.data, None, "train", dict(each.split("=") for each in options.columns), 0)
    command = [sys.executable, "-m", "litpost", "--help"]
    for lora in (False, True):
        with TemporaryDirectory() as folder:
            found = measure(options.model, rows, lora, folder)
        found["`litpost --help`"] = seconds(lambda: subprocess.run(command, check=True, capture_output=True))
        print(result := {"name": "chores", "lora": lora, "seconds": found})
        save([result], options.save)


if __name__ == "__main__":
    main()
