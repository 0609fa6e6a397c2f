"""Loading Transformers models, running packs through them, and exporting them."""

from litpost.models.export import export_model
from litpost.models.head import TokenScores
from litpost.models.language_model import LanguageModel
from litpost.models.loading import context_length, frozen_copy, load_model, load_tokenizer, vocabulary_size

__all__ = [
    "LanguageModel",
    "TokenScores",
    "context_length",
    "export_model",
    "frozen_copy",
    "load_model",
    "load_tokenizer",
    "vocabulary_size",
]
