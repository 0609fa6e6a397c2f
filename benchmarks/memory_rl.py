"""What Memory RL adds to a model that was supervised on fewer follow-ups: python -m benchmarks.memory_rl"""

import argparse
import logging
import warnings
from itertools import islice
from tempfile import TemporaryDirectory

import lightning as L

from litpost import MRL, ChatData, MemoryAware, Stage
from litpost.data.interactions import texts_in
from litpost.data.recall import generate
from litpost.graders import ExactMatch
from litpost.models.reactive.new import write_new_model

SHAPE = {
    "hidden_size": 96,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "slots": 8,
}
BATCH = 32


def run(folder: str, seed: int, hard: bool, supervised_steps: int, episodes: int) -> None:
    def trainer(**settings: int) -> L.Trainer:
        quiet = dict.fromkeys(
            ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
        )
        return L.Trainer(devices=1, default_root_dir=folder, num_sanity_val_steps=0, **quiet, **settings)

    def report(when: str) -> None:
        [found] = trainer().validate(module, data, verbose=False)
        figures = ", ".join(
            f"{name} {found[f'val/reward{end}']:.3f}"
            for name, end in (("intact", ""), ("wiped", "_wiped"), ("swapped", "_swapped"))
        )
        turns = " ".join(
            f"{found[f'val/interactions/{turn}/reward']:.2f}" for turn in range(chatter + 1, chatter + 4)
        )
        print(f"Seed {seed}, {when}: {figures}; by question {turns}", flush=True)

    L.seed_everything(seed, verbose=False)
    rows, chatter = list(islice(generate("train", seed, hard), supervised_steps * BATCH + episodes)), 2 * hard
    data = ChatData(
        rows[episodes:],
        list(islice(generate("validation", seed, hard), 512)),
        batch_size=BATCH,
        validation_batch_size=512,
    )
    write_new_model(f"{folder}/new", [text for row in rows for text in texts_in(row)], seed, **SHAPE)
    supervised = MemoryAware(f"{folder}/new", lr=1e-3, interactions=chatter + 1)
    trainer(max_epochs=1, limit_val_batches=0).fit(supervised, data)
    stages = [Stage(train=rows[:episodes], interactions=chatter + 3, epochs=1)]
    options = {
        "graders": [ExactMatch("recall")],
        "max_new_tokens": 3,
        "lr": 1e-4,
        "passes": 2,
        "ablations": True,
    }
    module = MRL(supervised.actor, tokenizer=supervised.tokenizer, stages=stages, **options)
    report("supervised on one question")
    trainer(max_epochs=1, limit_val_batches=0).fit(module, data)
    report(f"after {episodes} episodes of three")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--hard", action="store_true", help="shared values, an overwritten fact and chatter")
    parser.add_argument("--supervised-steps", type=int, default=500)
    parser.add_argument("--episodes", type=int, default=4096)
    options = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", "Nothing scored|.*LeafSpec|The `srun`")
    for seed in options.seeds:
        with TemporaryDirectory() as folder:
            run(folder, seed, options.hard, options.supervised_steps, options.episodes)


if __name__ == "__main__":
    main()
