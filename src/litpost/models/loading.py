"""Models and tokenizers from a Hub name, a folder or memory."""

import copy
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from litpost.errors import UsageError, require

ModelSource = str | PathLike | PreTrainedModel
TokenizerSource = str | PathLike | PreTrainedTokenizerBase


def load_model(source: ModelSource, role: str) -> PreTrainedModel:
    """A causal language model in fp32. A loaded one is converted in place: bf16 rounds small updates away."""
    if isinstance(source, str | PathLike):
        source, report = _from_pretrained(
            AutoModelForCausalLM.from_pretrained, source, role, dtype=torch.float32, output_loading_info=True
        )
        missing = sorted(report["missing_keys"])
        require(
            not missing,
            f"The {role}'s files lack {len(missing)} weights of a causal language model, which would start "
            f"from random values: {', '.join(missing[:3])}.",
        )
    if not isinstance(source, PreTrainedModel) or source.get_output_embeddings() is None:
        raise UsageError(
            f"The {role} must be a Hub name, a folder or a Transformers causal language model, "
            f"not {type(source).__name__}."
        )
    require(
        not source.config.is_encoder_decoder, f"The {role} is an encoder-decoder; it must be decoder-only."
    )
    require(not getattr(source, "is_quantized", False), f"The {role} is quantised, which is not supported.")
    if source.config.get_text_config() is not source.config:
        # Text never reaches a vision or audio tower, which would only cost optimizer state and decay.
        used = {*source.get_decoder().parameters(), *source.get_output_embeddings().parameters()}
        for weight in set(source.parameters()) - used:
            weight.requires_grad_(False)
    return source.float()


def load_tokenizer(source: TokenizerSource | None, actor: ModelSource) -> PreTrainedTokenizerBase:
    """The given tokenizer, or the one stored with the actor."""
    if source is None:
        if not isinstance(actor, str | PathLike):
            raise UsageError("The actor is a loaded model, so pass its tokenizer too: tokenizer=...")
        source = actor
    if isinstance(source, str | PathLike):
        name, source = source, _from_pretrained(AutoTokenizer.from_pretrained, source, "tokenizer")
        # Transformers builds an empty tokenizer for a folder that has only a model.
        require(
            len(source) > len(source.added_tokens_decoder) + 1,
            f"{name} holds no tokenizer. Name one with the `tokenizer` option.",
        )
    require(getattr(source, "is_fast", False), "The tokenizer must be backed by the `tokenizers` library.")
    return source


def frozen_copy(model: PreTrainedModel) -> PreTrainedModel:
    """A copy that takes no gradient. Weights that came from a bf16 checkpoint go back to bf16, losslessly."""
    copies: dict[int, Any] = {}
    for weight in model.parameters():
        narrow = weight.detach().to(torch.bfloat16, copy=True)
        values = narrow if torch.equal(narrow.to(weight.dtype), weight) else weight.detach().clone()
        copies[id(weight)] = torch.nn.Parameter(values, requires_grad=False)
    return copy.deepcopy(model, copies)


def vocabulary_size(model: PreTrainedModel) -> int:
    return model.config.get_text_config().vocab_size


def context_length(model: PreTrainedModel) -> int | None:
    """The longest sequence whose result does not depend on what else is in the call."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # One position past this changes the frequencies for all.
        return rope["original_max_position_embeddings"]
    length = getattr(config, "max_position_embeddings", None)
    if length and rope.get("rope_type") == "yarn" and rope.get("factor"):
        return max(length, int(rope["factor"] * rope.get("original_max_position_embeddings", length)))
    return length if length and length > 0 else None


def _from_pretrained(load: Callable[..., Any], source: str | PathLike, role: str, **options: Any) -> Any:
    folder = Path(source).expanduser()
    try:
        return load(str(folder if folder.is_dir() else source), trust_remote_code=False, **options)
    except (OSError, ValueError, SafetensorError) as error:
        where = "that folder" if folder.is_dir() else "a folder (none has that name) or the Hugging Face Hub"
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"Cannot load the {role} {str(source)!r} from {where}: {reason}") from error
