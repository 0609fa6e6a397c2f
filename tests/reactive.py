"""Tiny reactive models, their rows, and one conversation at a time with no padding to compare with."""

from functools import cache, partial
from itertools import islice

import torch

from litpost import (
    MRL,
    Autoregressive,
    JointLM,
    MaskedLM,
    MemoryAware,
    MemoryPretraining,
    ReactiveModel,
    Stage,
)
from litpost.data.interactions import InteractionFormat, texts_in
from litpost.data.recall import generate
from litpost.models.reactive import ReactiveConfig
from litpost.models.reactive.new import new_tokenizer
from tests.support import low_ids


def recall_rows(count, split="train", hard=False):
    return list(islice(generate(split, 0, hard), count))


def uneven_rows(count=5):
    """Queries of very different lengths, and from three to five follow-ups."""
    rows = recall_rows(count, hard=True)
    for index, row in enumerate(rows):
        row["query"] += " cat" * index**2
        row["interactions"] = row["interactions"][index % 3 :]
    return rows


@cache
def reactive_tokenizer():
    return new_tokenizer([text for row in recall_rows(300) for text in texts_in(row)], 1000)


def form():
    return InteractionFormat(reactive_tokenizer())


def reactive_model(seed=0, **settings):
    shape = {
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "slots": 3,
    }
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return ReactiveModel(
            ReactiveConfig(len(reactive_tokenizer()), max_position_embeddings=128, **shape | settings)
        )


def build(kind, actor=None, **options):
    return kind(actor or reactive_model(), tokenizer=reactive_tokenizer(), **options)


masked, autoregressive, joint, pretraining, aware = (
    partial(build, kind) for kind in (MaskedLM, Autoregressive, JointLM, MemoryPretraining, MemoryAware)
)


def mrl(*stages, **options):
    stages = [Stage(**{"interactions": 3, "epochs": 50} | each) for each in stages or [{}]]
    # Many stop ids, so that a random model's answers differ in length.
    defaults = {"graders": [low_ids], "max_new_tokens": 5, "passes": 1, "stop_ids": list(range(8, 400, 5))}
    return build(MRL, stages=stages, **defaults | options)


def as_tensor(ids):
    return torch.as_tensor(ids).long()[None]


def plain_memory(model, interactions, memory=None):
    memory = model.new_memory() if memory is None else memory
    for ids in interactions:
        memory = model.write(as_tensor(ids), memory)
    return memory


def plain_distributions(model, sequence, memory=None, temperature=1.0):
    """The log-probabilities of the whole vocabulary before each trained token, and those of the tokens."""
    ids = as_tensor(sequence.ids)
    trained = torch.tensor(sequence.trained[1:])
    log_probs = (model(ids, memory)[0, :-1][trained] / temperature).log_softmax(-1)
    return log_probs, log_probs.gather(1, ids[0, 1:][trained][:, None])[:, 0]


def sequences_of(row, count=None):
    return [form().interaction(each["query"], each["answer"]) for each in [row, *row["interactions"][:count]]]
