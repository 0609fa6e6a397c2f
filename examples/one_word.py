"""Teach SmolLM2-135M-Instruct to answer in one word, with RL. `make demo` runs this."""

import argparse
import itertools
import random
import time
from functools import partial

import lightning as L
from lightning.pytorch.loggers import TensorBoardLogger

from litpost import GRPO, GSPO, PPO, ChatData
from litpost.callbacks import StepProgress
from litpost.graders import ExactMatch
from litpost.hardware import default_precision
from litpost.objectives import Linear

NAMES = (
    "Anna Ben Cara David Emma Frank Grace Henry Iris Jack Kate Leo Maria Noah Olga Paul Rosa Sam Tina Victor"
)
CITIES = (
    "Berlin Boston Cairo Chicago Dublin Lima Lisbon London Madrid Oslo Paris Prague Rome Sydney Tokyo Vienna"
)
JOBS = "baker chef dentist doctor farmer lawyer nurse painter pilot teacher"

# The module, and the prompts in a step. Each samples 32 completions a step.
ALGORITHMS = {
    "GRPO": (partial(GRPO, group_size=8), 4),
    "GSPO": (partial(GSPO, group_size=8, minibatch_size=16), 4),
    "PPO": (partial(PPO, kl_beta=0, critic_warmup=0), 32),
}


def make_rows(count: int, seed: int) -> list[dict]:
    """Questions about `count` different people, so that any split holds its people out."""
    people = list(itertools.product(NAMES.split(), range(20, 70), JOBS.split(), CITIES.split()))
    rows = []
    for index, (name, age, job, city) in enumerate(random.Random(seed).sample(people, count)):
        facts = {"Which city?": city, "What job?": job, "How old?": str(age), "What name?": name}
        question, answer = list(facts.items())[index % len(facts)]
        text = f"{name}, {age}, is a {job} in {city}. {question} Answer in one word."
        prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
        rows.append({"prompt": prompt, "answer": answer})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--actor", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--algorithm", choices=ALGORITHMS, default="GRPO")
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", default="runs/demo")
    options = parser.parse_args()
    started = time.perf_counter()

    L.seed_everything(options.seed)
    rows = make_rows(1064, options.seed)
    held_out, examples = rows[:64], rows[:4]
    algorithm, batch_size = ALGORITHMS[options.algorithm]
    data = ChatData(train=rows[64:], validation=held_out, batch_size=batch_size)
    module = algorithm(
        actor=options.actor,
        graders=[ExactMatch("answer", ignore_case=True, allow_full_stop=True)],
        max_new_tokens=12,
        lr=2e-5,
        schedule=Linear(warmup=0),
    )
    trainer = L.Trainer(
        max_steps=options.steps,
        devices=1,
        precision=default_precision(),
        logger=TensorBoardLogger(options.folder, name=""),
        log_every_n_steps=1,
        callbacks=[StepProgress()],
        num_sanity_val_steps=0,
        enable_checkpointing=False,
        enable_model_summary=False,
    )

    def measure() -> tuple[float, list[str]]:
        accuracy = trainer.validate(module, datamodule=data, verbose=False)[0]["val/reward"]
        return accuracy, module.generate([row["prompt"] for row in examples], max_new_tokens=12)

    accuracy_before, replies_before = measure()
    trainer.fit(module, datamodule=data)
    accuracy_after, replies_after = measure()
    folder = f"{trainer.log_dir}/export"
    module.export(folder)

    for row, before, after in zip(examples, replies_before, replies_after, strict=True):
        print(f"\n{row['prompt'][-1]['content']}\n  before: {before!r}\n  after:  {after!r}")
    print(f"\nHeld-out greedy accuracy: {accuracy_before:.2f} before, {accuracy_after:.2f} after")
    print(f"Took {time.perf_counter() - started:.0f} s. The trained model is in {folder}")


if __name__ == "__main__":
    main()
