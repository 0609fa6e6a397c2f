"""Where a completion ends."""

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from litpost.data import ChatFormat
from litpost.sampling.interface import SamplingRules


def declared_stop_ids(model: PreTrainedModel, chat: ChatFormat) -> tuple[int, ...]:
    """Every ending that the generation config, the tokenizer or the chat template declares."""
    config = getattr(model, "generation_config", None)  # A reactive model has none.
    declared = [config and config.eos_token_id, chat.tokenizer.eos_token_id, chat.end_of_turn_id]
    return tuple(dict.fromkeys(int(id_) for ids in declared if ids is not None for id_ in np.ravel(ids)))


def has_stopped(ids: list[int], rules: SamplingRules, tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether the newest token is a stop id or completes a stop string."""
    if ids[-1] in rules.stop_ids:
        return True
    if not rules.stop_strings:
        return False
    # A token holds at least a byte. One more keeps the space that decoders strip from a first token.
    reach = max(len(stop.encode()) for stop in rules.stop_strings) + 1
    tail = tokenizer.decode(ids[-reach:], clean_up_tokenization_spaces=False)
    return any(stop in tail for stop in rules.stop_strings)


def completion_text(ids: list[int], rules: SamplingRules, tokenizer: PreTrainedTokenizerBase) -> str:
    """What the model wrote: without special tokens or its stop id, but with a stop string."""
    written = ids[:-1] if ids[-1] in rules.stop_ids else ids
    return str(tokenizer.decode(written, skip_special_tokens=True, clean_up_tokenization_spaces=False))
