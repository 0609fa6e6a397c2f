"""A new reactive model, with its tokenizer."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from litpost.data.interactions import MARKERS, TEMPLATE
from litpost.errors import require
from litpost.models.reactive.config import ReactiveConfig
from litpost.models.reactive.model import ReactiveModel
from litpost.seeding import Purpose, seeded_torch

_SMALLEST_VOCABULARY = 256 + len(MARKERS)


def new_tokenizer(texts: Iterable[str], vocab_size: int) -> PreTrainedTokenizerBase:
    """Byte-level BPE, in which a word is the same token at the start of a text as after a space."""
    require(vocab_size >= _SMALLEST_VOCABULARY, f"vocab_size must be at least {_SMALLEST_VOCABULARY}.")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", 1, 0)])
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=list(MARKERS), initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    named = {
        "pad_token": MARKERS.pad,
        "bos_token": MARKERS.start,
        "eos_token": MARKERS.end,
        "mask_token": MARKERS.mask,
    }
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE, **named)


def write_new_model(
    folder: str | PathLike, texts: Iterable[str], seed: int = 0, **settings: Any
) -> ReactiveModel:
    """`settings` are `ReactiveConfig`'s. The vocabulary is smaller than asked if the texts have few words."""
    require(not Path(folder).exists(), f"{folder} exists already.")
    config = ReactiveConfig(**settings)
    tokenizer = new_tokenizer(texts, config.vocab_size)
    with seeded_torch((seed, Purpose.NEW_WEIGHTS)):
        model = ReactiveModel(config.but(vocab_size=len(tokenizer)))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model
