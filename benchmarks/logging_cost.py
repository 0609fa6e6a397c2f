"""What the command line's default logging costs on the demo's task: python -m benchmarks.logging_cost

Further arguments go to `litpost fit`. Everything between two steps counts as logging, Lightning's loop
included, and so does recording metrics within a step.
"""

import json
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from lightning.pytorch import Callback

from examples.one_word import make_rows
from litpost.cli import main as litpost


class Cost(Callback):
    def on_train_start(self, trainer, module):
        record = module.record
        self.working = self.recording = 0.0

        def timed(*arguments):
            started = time.perf_counter()
            record(*arguments)
            self.recording += time.perf_counter() - started

        module.record, self.started = timed, time.perf_counter()

    def on_train_batch_end(self, trainer, module, *_):
        self.ended = time.perf_counter()
        self.working += module.step_metrics["seconds/step"]

    def on_fit_end(self, trainer, module):
        whole, steps = self.ended - self.started, trainer.global_step
        logging = whole - self.working + self.recording
        print(
            f"Logging: {logging / steps * 1e3:.1f} ms of a {whole / steps:.2f} s step: {logging / whole:.2%}"
        )


def main():
    with TemporaryDirectory() as folder:
        (rows := Path(folder, "rows.json")).write_text(json.dumps(make_rows(1000, 0)))
        grader = {"column": "answer", "ignore_case": True, "allow_full_stop": True}
        options = {
            "model": "GRPO",
            "model.actor": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "model.graders": json.dumps([{"class_path": "ExactMatch", "init_args": grader}]),
            "model.max_new_tokens": 12,
            "model.lr": 2e-5,
            "data.train": rows,
            "data.batch_size": 4,
            "trainer.max_steps": 80,
            "trainer.default_root_dir": Path(folder, "run"),
            "trainer.callbacks+": "benchmarks.logging_cost.Cost",
        }
        sys.argv[1:1] = ["fit", *(f"--{name}={value}" for name, value in options.items())]
        litpost()


if __name__ == "__main__":
    main()
