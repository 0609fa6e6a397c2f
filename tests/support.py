"""Short fits on tiny models, and plain Transformers to compare them with."""

import math
from functools import partial

import lightning as L
import numpy as np
import torch

from litpost import DPO, GRPO, GSPO, KTO, PPO, SFT, ChatData, EnvGRPO, RewardModeling
from litpost.algorithms import OnlineModule
from litpost.data import Demonstration, Pack, TokenSequence
from litpost.data.sequences import as_ids
from litpost.environments import Environment, Step
from litpost.models.sharding import whole
from litpost.objectives import Constant
from tests.tiny import tiny_model, tiny_tokenizer

CPU = torch.device("cpu")
PLAIN_SGD = {"optimizer": partial(torch.optim.SGD), "lr": 0.1, "schedule": Constant()}


def chat(*turns):
    """Alternating user and assistant turns."""
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]


def uneven_chats(count=7):
    return [{"messages": chat(f"Say {index}", "la " * (1 + index**3 % 41))} for index in range(count)]


def prompts(count=5):
    return [{"prompt": f"Task {index}" + "!" * index, "level": index} for index in range(count)]


def pairs(count=7):
    """Replies of very unequal length, of which the chosen ones say "yes"."""
    return [
        {
            "prompt": f"Pick {index}",
            "chosen": "yes " * (1 + index**3 % 11),
            "rejected": "no" * (1 + index**2 % 7),
        }
        for index in range(count)
    ]


def labelled(count=7):
    return [
        {
            "prompt": row["prompt"],
            "completion": row["chosen" if index % 3 else "rejected"],
            "label": index % 3 > 0,
        }
        for index, row in enumerate(pairs(count))
    ]


def rated(count=7):
    """Pairs, pairs with margins, and single rows with a score."""
    return [
        [
            row,
            row | {"margin": index / 4},
            {"prompt": row["prompt"], "completion": row["chosen"], "score": index / 3},
        ][index % 3]
        for index, row in enumerate(pairs(count))
    ]


def low_ids(completion_ids, **_):
    """A reward that varies between the samples of a random model."""
    return [float(np.mean(np.array(ids) < 130)) for ids in completion_ids]


def odd_levels_only(completion_ids, level, **_):
    """Leaves the groups of every other row flat."""
    return [score * (each % 2) for score, each in zip(low_ids(completion_ids), level, strict=True)]


def build(kind, architecture="llama", **options):
    actor = options.pop("actor", None) or tiny_model(architecture)
    if issubclass(kind, OnlineModule):
        # Many stop ids, so that a random model's completions differ in length.
        options = {"graders": [low_ids], "max_new_tokens": 10, "stop_ids": list(range(0, 256, 8))} | options
    if issubclass(kind, GRPO):
        options = {"group_size": 4} | options
    return kind(actor, **{"tokenizer": tiny_tokenizer()} | options)


sft, dpo, kto, reward_modeling, ppo, grpo, gspo = (
    partial(build, kind) for kind in (SFT, DPO, KTO, RewardModeling, PPO, GRPO, GSPO)
)


class Echo(Environment):
    """Answers each turn with some of it, and pays for low characters. A row's level sets its turns."""

    def reset(self, row):
        self.turns_left = 1 + row["level"] % 3 + int(self.rng.integers(2))

    def step(self, message):
        self.turns_left -= 1
        text = message["content"]
        return Step(
            f"You said {text[:3]!a}", np.mean([each < "a" for each in text + " a"]), self.turns_left == 0
        )


def env_grpo(architecture="llama", environment=None, **options):
    environment = environment or Echo()
    return build(EnvGRPO, architecture, **{"environment": environment, "graders": None} | options)


def flat(tensors):
    return torch.cat([whole(tensor.detach()).flatten().cpu() for tensor in tensors])


class History(L.Callback):
    """Each step's metrics, each update's gradient before clipping, and each rollout."""

    def __init__(self):
        self.metrics, self.gradients, self.rollouts = [], [], []

    def on_fit_start(self, trainer, module):
        if isinstance(module, OnlineModule):
            rollout = partial(OnlineModule.rollout, module)
            module.rollout = lambda *args: self.rollouts.append(rollout(*args)) or self.rollouts[-1]

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.gradients.append(flat(weight.grad for weight in module.parameters() if weight.requires_grad))

    def on_train_batch_end(self, trainer, *_):
        self.metrics.append({name: float(value) for name, value in trainer.callback_metrics.items()})

    def series(self, name):
        return [metrics[name] for metrics in self.metrics]

    @property
    def sampled_ids(self):
        return [[each.sequences[-1].ids.tolist() for each in rollout] for rollout in self.rollouts]


def trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    defaults = {"accelerator": "cpu", "devices": 1, "enable_model_summary": False, "num_sanity_val_steps": 0}
    return L.Trainer(**quiet | defaults | options)


def fit(module, data, steps=3, callbacks=(), ckpt_path=None, **options):
    history = History()
    data = data if isinstance(data, ChatData) else ChatData(data, batch_size=len(data), shuffle=False)
    trainer(max_steps=steps, callbacks=[history, *callbacks], **options).fit(
        module, data, ckpt_path=ckpt_path
    )
    history.weights = flat(module.parameters())
    del history.log, history.log_dict  # Lightning binds these to the module, which need not be pickled.
    return history


def assert_close_in_norm(found, expected, tolerance):
    assert found.shape == expected.shape
    assert (found - expected).norm() <= tolerance * expected.norm()


def assert_runs_agree(first, second):
    """Equal samples, gradients within 1e-5 of their norm, and equal weights and metrics."""
    assert first.sampled_ids == second.sampled_ids
    for found, expected in zip(first.gradients, second.gradients, strict=True):
        assert_close_in_norm(found, expected, 1e-5)
    torch.testing.assert_close(first.weights, second.weights, atol=1e-6, rtol=0)
    for found, expected in zip(first.metrics, second.metrics, strict=True):
        found, expected = (
            {name: each[name] for name in each if "tokens/s" not in name and "second" not in name}
            for each in (found, expected)
        )
        assert math.isfinite(found["train/loss"])  # Others are NaN in a step that has nothing to average.
        torch.testing.assert_close(found, expected, atol=2e-6, rtol=1e-5, equal_nan=True)


def pack_of(rows, device=CPU):
    """From (ids, trained) pairs."""
    return Pack(
        [Demonstration([TokenSequence(as_ids(ids), np.array(trained))]) for ids, trained in rows], device
    )


def plain_log_probs(model, sequence, temperature=1.0):
    """One unpacked row through the model's own forward."""
    ids = torch.tensor(sequence.ids, device=model.device).long()
    log_probs = (model(input_ids=ids[None]).logits[0, :-1].float() / temperature).log_softmax(-1)
    return log_probs.gather(1, ids[1:, None])[:, 0][torch.tensor(sequence.trained[1:])]


def gradient_of(loss, *models):
    weights = [weight for model in models for weight in model.parameters() if weight.requires_grad]
    return flat(torch.autograd.grad(loss, weights, materialize_grads=True))


def plain_reply(model, prompt, reply):
    """The log-probabilities of a ChatML reply and its terminator, with no help from litpost."""
    tokenizer = tiny_tokenizer()
    start = tokenizer.encode(f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n")
    return plain_log_probs(model, TokenSequence.of_completion(start, tokenizer.encode(reply + "<|im_end|>")))
