"""Teach SmolLM2-135M-Instruct to answer in one word, with RL. `make demo` runs this."""

import argparse
import itertools
import random
import time
from functools import partial

import lightning as L

from litpost import GRPO, GSPO, PPO, ChatData
from litpost.callbacks import (
    Evaluate,
    ExportModel,
    GenerateSamples,
    RunCheckpoint,
    StepProgress,
    TokenCounter,
)
from litpost.graders import ExactMatch
from litpost.hardware import default_precision
from litpost.objectives import Linear
from litpost.report import write_report
from litpost.report.runs import Run
from litpost.tracking import CSV, TensorBoard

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
    parser.add_argument("--folder", help="default: the next free runs/exp_NNN")
    options = parser.parse_args()
    started = time.perf_counter()

    L.seed_everything(options.seed)
    rows = make_rows(1064, options.seed)
    algorithm, batch_size = ALGORITHMS[options.algorithm]
    data = ChatData(train=rows[64:], validation=rows[:64], batch_size=batch_size)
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
        default_root_dir=options.folder,
        logger=[TensorBoard(), CSV()],
        log_every_n_steps=1,
        callbacks=[
            RunCheckpoint(),
            ExportModel(),
            StepProgress(),
            Evaluate(every_fraction=0.25),
            GenerateSamples(),
            TokenCounter(),
        ],
        num_sanity_val_steps=0,
        enable_model_summary=False,
    )
    trainer.fit(module, datamodule=data)

    run = Run.read(trainer.default_root_dir)
    _, (first, last) = run.conversations(4)
    for before, after in zip(first, last, strict=True):
        question, said_before, said_after = (
            each["content"] for each in (*before["messages"][-2:], after["messages"][-1])
        )
        print(f"\n{question}\n  before: {said_before!r}\n  after:  {said_after!r}")
    accuracy = run.history["val/reward"].dropna()
    print(f"\nHeld-out greedy accuracy: {accuracy.iloc[0]:.2f} before, {accuracy.iloc[-1]:.2f} after")
    print(f"Took {time.perf_counter() - started:.0f} s. The report is in {write_report(run.folder)}")


if __name__ == "__main__":
    main()
