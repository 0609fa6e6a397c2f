"""Models and tokenizers from a Hub name, a folder or memory."""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from os import PathLike
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.tokenization_auto import get_tokenizer_config
from transformers.utils import find_adapter_config_file

from litpost.errors import UsageError, require

_CLASSIFIER = "ForSequenceClassification"

ModelSource = str | PathLike | PreTrainedModel
TokenizerSource = str | PathLike | PreTrainedTokenizerBase


_stops_at_weights = ContextVar("stops_at_weights", default=False)
_has_no_weights = ContextVar("has_no_weights", default=False)
_hub_options: ContextVar[tuple[bool, Any, str | None]] = ContextVar(
    "hub_options", default=(False, None, None)
)


class WeightsNeeded(BaseException):
    """Not an `Exception`, so that nothing on the way up mistakes it for a failure."""


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def stopping_at_weights() -> AbstractContextManager[None]:
    """To check options and names only: `load_model` reads a config, and then raises `WeightsNeeded`."""
    return _setting(_stops_at_weights, True)


def without_weights() -> AbstractContextManager[None]:
    """`load_model` reads only a config, and gives a model on the meta device."""
    return _setting(_has_no_weights, True)


def hub_options(
    trust_remote_code: bool, name: Any = None, revision: str | None = None
) -> AbstractContextManager[None]:
    """For whatever is loaded meanwhile. The revision is of `name` alone, not of an adapter's base."""
    return _setting(_hub_options, (trust_remote_code, name, revision))


def pinned_revision(source: str | PathLike) -> str | None:
    _, name, revision = _hub_options.get()
    return revision if source == name else None


def load_model(source: ModelSource, role: str) -> PreTrainedModel:
    """A causal language model or a sequence classifier, in fp32: bf16 rounds small updates away.

    A loaded one is converted in place.
    """
    if isinstance(source, str | PathLike):
        config = from_pretrained(AutoConfig.from_pretrained, source, role)
        saved_as = config.architectures or [""]
        if _stops_at_weights.get():
            raise WeightsNeeded
        auto = (
            AutoModelForSequenceClassification if saved_as[0].endswith(_CLASSIFIER) else AutoModelForCausalLM
        )
        if _has_no_weights.get():
            with torch.device("meta"):
                return auto.from_config(config, trust_remote_code=_hub_options.get()[0]).float()
        source, report = from_pretrained(
            auto.from_pretrained, source, role, dtype=torch.float32, output_loading_info=True
        )
        missing = sorted(report["missing_keys"])
        require(
            not missing,
            f"The {role}'s files lack {len(missing)} weights of a {type(source).__name__}, which would start "
            f"from random values: {', '.join(missing[:3])}.",
        )
    if not isinstance(source, PreTrainedModel) or not (
        is_classifier(source) or source.get_output_embeddings()
    ):
        raise UsageError(
            f"The {role} must be a Hub name, a folder or a Transformers model with its head, "
            f"not {type(source).__name__}."
        )
    require(
        not source.config.is_encoder_decoder, f"The {role} is an encoder-decoder; it must be decoder-only."
    )
    require(not getattr(source, "is_quantized", False), f"The {role} is quantised, which is not supported.")
    return source.float()


def backbone_of(model: PreTrainedModel) -> PreTrainedModel:
    """The model without its head."""
    return cast(PreTrainedModel, model.base_model)


def is_classifier(model: PreTrainedModel) -> bool:
    return any(kind.__name__.endswith(_CLASSIFIER) for kind in type(model).__mro__)


def adapter_base(source: str | PathLike, role: str) -> tuple[str, bool] | None:
    """If `source` holds an adapter: the name of its base model, and whether it is a classifier's."""

    def read(name: str, revision: str | None, **_: Any) -> Any:
        path = find_adapter_config_file(name, revision=revision)
        return path and json.loads(Path(path).read_text(encoding="utf-8"))

    if not (config := from_pretrained(read, source, role)):
        return None
    require(
        config.get("base_model_name_or_path"),
        f"The adapter {source} names no base model. Give that as the {role}, and the adapter as lora.",
    )
    return config["base_model_name_or_path"], config.get("task_type") == "SEQ_CLS"


def freeze_other_modalities(model: PreTrainedModel) -> None:
    """Text never reaches a vision or audio tower, which would only cost optimizer state and decay."""
    if model.config.get_text_config() is not model.config:
        head = getattr(model, "score", None) or model.get_output_embeddings() or torch.nn.Module()
        for weight in set(model.parameters()) - {*model.get_decoder().parameters(), *head.parameters()}:
            weight.requires_grad_(False)


def load_tokenizer(source: TokenizerSource | None, actor: ModelSource) -> PreTrainedTokenizerBase:
    """The given tokenizer, or the one stored with the actor."""
    if source is None:
        if not isinstance(actor, str | PathLike):
            raise UsageError("The model is a loaded one, so pass its tokenizer too: tokenizer=...")
        base = adapter_base(actor, "model")  # An adapter is often saved without a tokenizer.
        source = base[0] if base and not from_pretrained(get_tokenizer_config, actor, "tokenizer") else actor
    if isinstance(source, str | PathLike):
        name, source = source, from_pretrained(AutoTokenizer.from_pretrained, source, "tokenizer")
        # Transformers builds an empty tokenizer for a folder that has only a model.
        require(
            len(source) > len(source.added_tokens_decoder) + 1,
            f"{name} holds no tokenizer. Name one with the `tokenizer` option.",
        )
    require(getattr(source, "is_fast", False), "The tokenizer must be backed by the `tokenizers` library.")
    return source


def vocabulary_size(model: PreTrainedModel) -> int:
    return model.config.get_text_config().vocab_size


def rope_switch(model: PreTrainedModel) -> int | None:
    """With LongRoPE, one position past this changes the frequencies of the whole call."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def context_length(model: PreTrainedModel) -> int | None:
    """The longest sequence whose result does not depend on what else is in the call."""
    if switch := rope_switch(model):
        return switch
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    length = getattr(config, "max_position_embeddings", None)
    if length and rope.get("rope_type") == "yarn" and rope.get("factor"):
        return max(length, int(rope["factor"] * rope.get("original_max_position_embeddings", length)))
    return length if length and length > 0 else None


def location(source: str | PathLike) -> str:
    folder = Path(source).expanduser()
    return str(folder if folder.is_dir() else source)


def lasting_name(model: PreTrainedModel) -> str:
    """Its Hub name, or a path to its folder that holds from anywhere. Empty if it has neither."""
    name = model.name_or_path or ""
    return str(Path(name).resolve()) if name and Path(name).is_dir() else name


def from_pretrained(load: Callable[..., Any], source: str | PathLike, role: str, **options: Any) -> Any:
    try:
        is_trusted, revision = _hub_options.get()[0], pinned_revision(source)
        return load(location(source), trust_remote_code=is_trusted, revision=revision, **options)
    except (OSError, ValueError, SafetensorError) as error:
        is_folder = Path(location(source)).is_dir()
        require(
            not (is_folder and Path(location(source), "export").is_dir()),
            f"{source} is a run folder. Its model is {Path(source, 'export')}.",
        )
        require(
            "trust_remote_code" not in str(error),
            f"The {role} {source} has code of its own. Read it, and set trust_remote_code: true to run it.",
        )
        where = "that folder" if is_folder else "a folder (none has that name) or the Hugging Face Hub"
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"Cannot load the {role} {str(source)!r} from {where}: {reason}") from error
