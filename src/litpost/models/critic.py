"""PPO's critic: a backbone, unless it shares the actor's, and a value head."""

import copy

from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from litpost.errors import require
from litpost.models.copies import trainable_copy
from litpost.models.loading import ModelSource, backbone_of, freeze_other_modalities, is_classifier
from litpost.models.lora import adapted_layers, adapter_of, add_adapter, lora_config
from litpost.models.roles import check_reads_same_ids, load_plain
from litpost.models.scalars import new_scalar_head


def build_critic(
    source: ModelSource | None, shared: bool, actor: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> tuple[PreTrainedModel | None, nn.Module]:
    """Under LoRA the critic trains an adapter too, and a copy of the actor shares its frozen weights."""
    model = actor if source is None else load_plain(source, "critic", classifier=None)
    require(model.base_model is not model, f"{type(model).__name__} has no backbone to make a critic of.")
    head = (
        copy.deepcopy(model.score) if is_classifier(model) else new_scalar_head(backbone_of(model), bias=True)
    )
    assert isinstance(head, nn.Module)
    if shared:
        return None, head
    has_lora = bool(adapted_layers(actor))
    # Even a given model is copied: it may be a grader's or the reference as well.
    backbone = trainable_copy(backbone_of(model), share_frozen=has_lora and source is None)
    if source is not None:
        check_reads_same_ids(model, "critic", actor, tokenizer)
        backbone.requires_grad_(True)
        if has_lora:
            _, like = adapter_of(actor)
            add_adapter(backbone, lora_config({"r": like.r, "lora_alpha": like.lora_alpha}), None)
        freeze_other_modalities(backbone)
    return backbone, head.requires_grad_(True)
