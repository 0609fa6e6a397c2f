"""Loading Transformers models, running packs through them, and exporting them."""

from litpost.models.backbone import Backbone
from litpost.models.copies import frozen_copy
from litpost.models.head import TokenScores
from litpost.models.language_model import LanguageModel
from litpost.models.loading import context_length, load_model, load_tokenizer, vocabulary_size
from litpost.models.runners import Runners

__all__ = [
    "Backbone",
    "LanguageModel",
    "Runners",
    "TokenScores",
    "context_length",
    "frozen_copy",
    "load_model",
    "load_tokenizer",
    "vocabulary_size",
]
