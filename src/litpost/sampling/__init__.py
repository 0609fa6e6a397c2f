"""Sampling completions from a language model."""

from transformers import PreTrainedTokenizerBase

from litpost.models import LanguageModel
from litpost.sampling.cached import CachedSampler
from litpost.sampling.interface import Completion, Request, Sampler, SamplingRules
from litpost.sampling.padded import PaddedSampler
from litpost.sampling.stops import declared_stop_ids

__all__ = ["Completion", "Request", "Sampler", "SamplingRules", "declared_stop_ids", "sampler_for"]


def sampler_for(
    model: LanguageModel, tokenizer: PreTrainedTokenizerBase, pack_tokens: int, cache_bytes: int | None = None
) -> Sampler:
    engine = CachedSampler if model.packed else PaddedSampler
    return engine(model, tokenizer, pack_tokens, cache_bytes)
