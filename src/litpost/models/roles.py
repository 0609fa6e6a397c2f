"""A model made ready for its role: to be trained, with or without an adapter, or only to be read."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from litpost.errors import UsageError, require
from litpost.models.copies import frozen_copy, trainable_copy
from litpost.models.loading import (
    ModelSource,
    adapter_base,
    freeze_other_modalities,
    is_classifier,
    load_model,
    load_tokenizer,
    location,
    pinned_revision,
    vocabulary_size,
)
from litpost.models.lora import (
    adapted_layers,
    add_adapter,
    drop_idle_layers,
    load_adapter,
    lora_config,
    unfreeze_adapter,
)
from litpost.models.merging import merged_copy
from litpost.models.reactive import ReactiveModel
from litpost.models.scalars import agree_on_padding, as_classifier, check_classifier

# True, `peft.LoraConfig`'s arguments, or an adapter to continue. A `LoraConfig` itself is accepted too.
LoraSettings = bool | Mapping[str, Any] | str | PathLike


def load_trainable(
    source: ModelSource, role: str, lora: LoraSettings | None, classifier: bool
) -> PreTrainedModel:
    """A language model or a one-label classifier. One that comes with an adapter continues it."""
    model = _with_its_adapter(source, role)
    if adapted_layers(model):
        require(
            lora in (None, True, False),
            f"lora cannot apply: the {role} has an adapter already. To continue it, set lora: true.",
        )
        if lora is False:
            model = merged_copy(model)
    if classifier and not is_classifier(model):
        refuse_reactive(model)
        require(
            not adapted_layers(model),
            f"The {role}'s adapter is a language model's. Give its merged export, or set lora: false.",
        )
        # A loaded language model stays the caller's own.
        model = as_classifier(model if isinstance(source, str | PathLike) else trainable_copy(model))
    _check_kind(model, role, classifier)
    if model.device.type == "meta":
        return model
    if adapted_layers(model):
        unfreeze_adapter(model)
    elif isinstance(lora, str | PathLike):
        load_adapter(model, location(lora))
    elif lora not in (None, False):
        add_adapter(
            model, lora_config({} if lora is True else lora), "SEQ_CLS" if classifier else "CAUSAL_LM"
        )
    if classifier and adapted_layers(model):
        has_head = any(weight.requires_grad for weight in model.get_submodule("score").parameters())
        require(has_head, "The adapter has no score head, so it is not a reward model's.")
    freeze_other_modalities(model)
    return model


def load_plain(source: ModelSource, role: str, classifier: bool | None) -> PreTrainedModel:
    """With any adapter merged. `classifier` says which kind it must be, if it matters."""
    model = _with_its_adapter(source, role)
    if adapted_layers(model):
        model = merged_copy(model)
    _check_kind(model, role, is_classifier(model) if classifier is None else classifier)
    return model


def load_reference(
    source: ModelSource | None, actor: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> PreTrainedModel:
    """A frozen copy of `source`, or of the actor. Under LoRA that copies only the adapter."""
    if source is None:
        reference = frozen_copy(actor, share_frozen=bool(adapted_layers(actor)))
        drop_idle_layers(reference)
        return reference
    model = load_plain(source, "reference", classifier=False)
    check_reads_same_ids(model, "reference", actor, tokenizer)
    return frozen_copy(model)


def check_reads_same_ids(
    model: PreTrainedModel, role: str, actor: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> None:
    """The reference and the critic are given the actor's token ids, which must mean the same to them."""
    refusal = f"The {role} cannot read the actor's tokens"
    sizes = vocabulary_size(model), vocabulary_size(actor)
    try:
        theirs = load_tokenizer(None, name).get_vocab() if (name := model.config.name_or_path) else None
    except UsageError:
        theirs = None  # Its size is then all that there is to go by.
    require(
        sizes[0] == sizes[1] or (theirs and sizes[0] > sizes[1]),
        f"{refusal}: its vocabulary has {sizes[0]} tokens and the actor's {sizes[1]}.",
    )
    if theirs:
        texts = {id_: text for text, id_ in theirs.items()}
        for id_, text in sorted((id_, text) for text, id_ in tokenizer.get_vocab().items()):
            require(
                texts.get(id_) == text,
                f"{refusal}: token {id_} is {texts.get(id_)!r} in its tokenizer and {text!r} in the actor's.",
            )


def _with_its_adapter(source: Any, role: str) -> PreTrainedModel:
    if isinstance(source, str | PathLike) and (base := adapter_base(source, role)):
        name, is_for_scores = base
        require(not pinned_revision(source), f"revision cannot apply: the {role} is an adapter.")
        model = load_model(name, f"{role}'s base model")
        if model.device.type == "meta":
            return model
        if is_for_scores and not is_classifier(model):
            model = as_classifier(model)
        load_adapter(model, location(source))
        if is_for_scores:  # An adapter has no config to say where its score is read.
            agree_on_padding(model, load_tokenizer(None, source))
        return model
    is_wrapped = hasattr(source, "get_base_model")  # A `PeftModel`.
    model = load_model(source.get_base_model() if is_wrapped else source, role)
    require(
        adapted_layers(model) or not (is_wrapped or getattr(model, "peft_config", None)),
        f"The {role}'s adapter must be of type LoRA.",
    )
    return model


def refuse_reactive(model: PreTrainedModel) -> None:
    require(
        not isinstance(model, ReactiveModel),
        "A reactive model cannot apply here. It trains with MRL and its supervised stages.",
    )


def _check_kind(model: PreTrainedModel, role: str, classifier: bool) -> None:
    kind = "sequence classifier, as RewardModeling exports" if classifier else "causal language model"
    require(is_classifier(model) == classifier, f"The {role} must be a {kind}, not a {type(model).__name__}.")
    if classifier and model.device.type != "meta":
        check_classifier(model, role)
