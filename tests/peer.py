"""TRL's trainers, set up to take the same plain SGD steps as `PLAIN_SGD`."""

from datasets import Dataset
from transformers import TrainerCallback

from tests.support import assert_close_in_norm, flat

SETTINGS = {
    "output_dir": "trl",
    "optim": "sgd",
    "learning_rate": 0.1,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "logging_steps": 1,
    "use_cpu": True,
    "bf16": False,
    "save_strategy": "no",
    "disable_tqdm": True,
}


class Gradients(TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_pre_optimizer_step(self, *_, model, **__):
        self.seen.append(flat(weight.grad for weight in model.parameters() if weight.requires_grad))


def train_peer(kind, rows, **arguments):
    """Each update's gradient, and what was logged for it."""
    gradients = Gradients()
    peer = kind(train_dataset=Dataset.from_list(rows), callbacks=[gradients], **arguments)
    peer.train()
    return gradients.seen, peer.state.log_history[: len(gradients.seen)]


def assert_same_gradients(history, gradients):
    for ours, theirs in zip(history.gradients, gradients, strict=True):
        assert theirs.any()
        assert_close_in_norm(ours, theirs, 1e-4)
