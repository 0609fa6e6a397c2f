"""litpost through `litpost fit`, with its default loggers and callbacks."""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.contenders.with_litpost import Laps, asking, module_settings, trainer_settings
from benchmarks.workload import Stopwatch, Workload
from litpost.cli import main


def fit(workload: Workload, stopwatch: Stopwatch) -> None:
    class OwnLaps(Laps):
        def __init__(self) -> None:
            super().__init__(stopwatch)

    def grade(completion_ids: list[list[int]], **_: object) -> list[float]:
        return stopwatch.reward(completion_ids)

    # A config names these by their import paths.
    for each in (OwnLaps, grade, asking(workload.rows)):
        each.__module__, each.__qualname__ = __name__, each.__name__
        globals()[each.__name__] = each
    kind, arguments = module_settings(workload, f"{__name__}.grade", f"{__name__}.Asks")
    with TemporaryDirectory() as folder:
        rows, config = Path(folder, "rows.json"), Path(folder, "config.yaml")
        rows.write_text(json.dumps(workload.rows))
        trainer = {"default_root_dir": f"{folder}/run", "callbacks": [f"{__name__}.OwnLaps"]}
        data = {"train": str(rows), "batch_size": len(workload.batches[0]), "shuffle": False}
        parts = {
            "model": {"class_path": kind, "init_args": arguments},
            "data": data | {"cache_dir": f"{folder}/cache"},
            "trainer": trainer_settings(workload) | trainer,
        }
        config.write_text(json.dumps(parts))
        sys.argv[1:] = ["fit", "--config", str(config)]
        main()


sft = dpo = kto = reward = ppo = grpo = gspo = env_grpo = fit
