"""Changing a model's tokenizer: its chat template, and new tokens."""

import copy

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from litpost.data.templates import CHATML_TOKENS, template_named
from litpost.errors import require
from litpost.models.loading import vocabulary_size
from litpost.models.lora import adapted_layers


def customised(
    tokenizer: PreTrainedTokenizerBase,
    model: PreTrainedModel,
    chat_template: str | None,
    added_tokens: list[str] | None,
) -> PreTrainedTokenizerBase:
    """A copy of the tokenizer. The model gets a row for each new token, at the mean of the old ones."""
    if chat_template is None and added_tokens is None:
        return tokenizer
    are_tokens = isinstance(added_tokens or [], list | tuple) and all(
        each and isinstance(each, str) for each in added_tokens or ()
    )
    require(are_tokens, "added_tokens must be a list of strings.")
    tokenizer, known = copy.deepcopy(tokenizer), len(tokenizer)
    if chat_template is not None:
        tokenizer.chat_template = template_named(chat_template)
    tokenizer.add_tokens(list(CHATML_TOKENS * (chat_template == "chatml")), special_tokens=True)
    tokenizer.add_tokens(list(added_tokens or ()))
    if len(tokenizer) > known:
        require(
            not adapted_layers(model),
            "New tokens cannot apply with lora, which would leave their embeddings untrained. "
            "Train the full weights first, or use chat_template: plain, which adds none.",
        )
        if len(tokenizer) > vocabulary_size(model):
            with torch.random.fork_rng([]):
                model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
            for weight in layer.parameters():
                weight.data[known : len(tokenizer)] = weight.data[:known].mean(0, dtype=torch.float64)
    return tokenizer
