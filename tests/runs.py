"""Runs in a run folder, which can be stopped and taken up again."""

from functools import partial
from pathlib import Path

import lightning as L
import pytest

from litpost import ChatData, RunStopped
from litpost.callbacks import RunCheckpoint
from tests.support import (
    dpo,
    env_grpo,
    fit,
    grpo,
    gspo,
    kto,
    labelled,
    pairs,
    ppo,
    prompts,
    rated,
    reward_modeling,
    sft,
    uneven_chats,
)
from tests.tiny import tiny_model

STEPS = 5  # Five rows in batches of three: two epochs of two steps, the second one short, and one more.
ALGORITHMS = {
    "sft": (sft, uneven_chats),
    "dpo": (dpo, pairs),
    "kto": (kto, labelled),
    "reward": (reward_modeling, rated),
    "ppo": (partial(ppo, critic_warmup=2, minibatch_size=2), prompts),
    "grpo": (partial(grpo, kl_beta=0.1, passes=2), prompts),
    "gspo": (partial(gspo, minibatch_size=7), prompts),
    "episodes": (partial(env_grpo, per_turn=True, group_size=2), prompts),
    "dpo-lora": (partial(dpo, lora={"r": 1}), pairs),
    "reward-lora": (partial(reward_modeling, lora={"r": 2}), rated),
    "ppo-lora": (partial(ppo, critic_warmup=2, lora={"r": 2}), prompts),
    "sft-dropout": (lambda **options: sft(actor=tiny_model("gpt2"), dropout=True, **options), uneven_chats),
}


class AtStep(L.Callback):
    """Calls `action(trainer)` when that step is done."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            self.action(trainer)


class Scripted(L.Callback):
    """A validation reward that is best after step 4."""

    def on_validation_epoch_end(self, trainer, module):
        self.log("val/reward", [0.1, 0.7, float("nan"), 0.9, 0.2, 0.7, 0.3][trainer.global_step - 1])


def exit_after(step):
    return AtStep(
        step,
        lambda trainer: trainer.is_global_zero and Path(trainer.default_root_dir, "GRACEFUL_EXIT").touch(),
    )


def run(name="sft", folder="run", steps=STEPS, callbacks=(), saver=None, options=None, data=None, **settings):
    build, rows = ALGORITHMS[name]
    module = build(**{"lr": 1e-2} | (options or {}))
    data = ChatData(**{"train": rows(5), "batch_size": 3} | (data or {}))
    callbacks = [saver or RunCheckpoint(), *callbacks]
    history = fit(
        module, data, steps, callbacks, enable_checkpointing=True, default_root_dir=folder, **settings
    )
    history.module = module
    return history


def run_until(step, *arguments, callbacks=(), **settings):
    with pytest.raises(RunStopped):
        run(*arguments, callbacks=[*callbacks, exit_after(step)], **settings)


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def contents(folder):
    """Each file's bytes, and when they were written."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}
