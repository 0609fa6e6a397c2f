"""Heads that give one number for a hidden state: a reward model's score, or a critic's value."""

import copy

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoModelForSequenceClassification,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from litpost.errors import require
from litpost.models.loading import backbone_of
from litpost.seeding import Purpose, derive_seed, generator


def scalars(head: nn.Module, states: Tensor) -> Tensor:
    """In fp32, where the head is: half precision would tie scores that are close."""
    with torch.autocast(states.device.type, enabled=False):
        return head(states.to(next(head.parameters()).dtype))[:, 0].float()


@torch.no_grad()
def new_scalar_head(backbone: PreTrainedModel, bias: bool = False) -> nn.Linear:
    """Small enough to start near 0, and large enough to pass the backbone a gradient."""
    if backbone.device.type == "meta":  # Only its rows are being inspected.
        return nn.Linear(1, 1, bias, device="meta")
    width = _probe(backbone).shape[-1]
    head = nn.utils.skip_init(nn.Linear, width, 1, bias=bias, device=backbone.device)
    head.weight.copy_(
        torch.from_numpy(generator(derive_seed(Purpose.NEW_WEIGHTS)).normal(0, 0.1 / width**0.5, width))
    )
    if bias:
        head.bias.zero_()
    return head


def as_classifier(model: PreTrainedModel) -> PreTrainedModel:
    """A one-label sequence classifier on a language model's own backbone."""
    name = type(model).__name__
    config = copy.deepcopy(model.config)
    require(
        type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING and model.base_model is not model,
        f"{name} cannot be a reward model: Transformers has no sequence classifier for it.",
    )
    config.num_labels = 1
    with torch.device("meta"):
        classifier = AutoModelForSequenceClassification.from_config(config)
    setattr(classifier, classifier.base_model_prefix, model.base_model)
    if isinstance(getattr(classifier, "score", None), nn.Linear):
        classifier.score = new_scalar_head(backbone_of(model), classifier.score.bias is not None)
    require(
        model.device.type == "meta" or not any(weight.is_meta for weight in classifier.parameters()),
        f"{name} cannot be a reward model: its classifier is not a linear layer on the last token.",
    )
    return classifier.train(model.training)


@torch.no_grad()
def check_classifier(model: PreTrainedModel, role: str) -> None:
    require(model.config.num_labels == 1, f"The {role} has {model.config.num_labels} labels; a score is one.")
    refusal = f"The {role} must be a decoder whose score is a linear layer on its last token."
    require(isinstance(getattr(model, "score", None), nn.Module), refusal)
    found, expected = scalars(model.score, _probe(backbone_of(model))[:, -1]), _probe(model)[:, 0]  # type: ignore[arg-type]
    require(torch.allclose(found, expected, rtol=1e-2, atol=1e-4), refusal)


def agree_on_padding(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> int | None:
    """A classifier skips the config's pad id to find the end of a row, so that must be the tokenizer's."""
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    for config in (model.config, model.config.get_text_config(), backbone_of(model).config):
        config.pad_token_id = tokenizer.pad_token_id
    return tokenizer.pad_token_id


def _probe(model: PreTrainedModel) -> Tensor:
    """The model's first output on three tokens, none of them padding."""
    pad_id = getattr(model.config.get_text_config(), "pad_token_id", None)
    ids = torch.tensor([[id_ for id_ in range(4) if id_ != pad_id][:3]], device=model.device)
    was_training = model.training
    output = model.eval()(input_ids=ids, use_cache=False, return_dict=True)[0]
    model.train(was_training)
    return output
