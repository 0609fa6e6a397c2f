"""Finds out which fast paths give a model's own results, by running both."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from litpost.data.sequences import Ids, as_ids
from litpost.data.tree import PrefixTree
from litpost.errors import require
from litpost.models.attention import run_backbone, use_custom_attention
from litpost.models.copies import sharing_weights
from litpost.models.head import VocabularyHead
from litpost.models.loading import vocabulary_size
from litpost.models.tree_attention import TreeAttention
from litpost.models.working_copy import Casts, WorkingCopy

_PACKABLE_LAYERS = {"full_attention", "sliding_attention"}


@dataclass(frozen=True)
class Route:
    """Why a model must run as padded rows, if it must, and whether it must also compute its own logits."""

    why_padded: str | None
    own_head: bool

    def padded_output(self, model: PreTrainedModel, ids: Tensor, mask: Tensor, **options: bool) -> Any:
        module = model if self.own_head else model.base_model
        return module(input_ids=ids, attention_mask=mask, use_cache=False, return_dict=True, **options)

    def states_in(self, output: Any) -> Tensor:
        return output.logits if self.own_head else output.last_hidden_state


@torch.no_grad()
def find_route(source: PreTrainedModel) -> Route:
    """For a language model, or for a backbone with no head."""
    model = WorkingCopy(source, Casts(torch.float32, keep=False)).model
    why_own_head = None if model.get_output_embeddings() is None else _why_own_head(model)
    route = Route(why_own_head or _why_not_packed(sharing_weights(model)), own_head=why_own_head is not None)
    require(
        not route.why_padded or _ignores_padding(model, route),
        f"{type(source).__name__} cannot be trained: its results for a row change with what follows it.",
    )
    return route


def _probe_rows(model: PreTrainedModel) -> list[Ids]:
    """A row, one that branches from it, and one that shares nothing with them."""
    ids = np.random.default_rng(0).integers(vocabulary_size(model), size=(3, 8))
    ids[1, :3] = ids[0, :3]
    return [as_ids(row) for row in ids]


def _agree(found: Tensor, expected: Tensor) -> bool:
    # `set_float32_matmul_precision` may have made fp32 products coarser, so measure them.
    matrix = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    product = (matrix.to(expected.device) @ matrix.to(expected.device)).cpu()
    is_exact = torch.allclose(product.double(), matrix.double() @ matrix.double(), atol=1e-4)
    # Attention scores in the thousands, which real models have, round to parts in 10,000 even in fp32.
    tolerance = 1e-3 if is_exact else 3e-2
    is_ruled_out = expected < -1e30  # A masked logit would make any difference look small.
    if not torch.equal(found < -1e30, is_ruled_out):
        return False
    found, expected = found[~is_ruled_out], expected[~is_ruled_out]
    return bool((found - expected).norm() <= tolerance * expected.norm())


def _ignores_padding(model: PreTrainedModel, route: Route) -> bool:
    ids = torch.tensor(np.stack(_probe_rows(model)), device=model.device).long()
    mask = torch.ones_like(ids)
    mask[0, 5:] = 0
    padded, alone = (
        route.states_in(route.padded_output(model, ids, mask)),
        route.states_in(route.padded_output(model, ids[:2, :5], mask[:2, :5])),
    )
    return _agree(padded[:2, :5], alone)


def _why_own_head(model: PreTrainedModel) -> str | None:
    linear = model.get_output_embeddings()
    if type(linear) is not nn.Linear or model.base_model is model:
        return "its head is not a plain linear layer"
    ids = torch.tensor(_probe_rows(model)[0], device=model.device).long()[None]
    hidden = model.base_model(input_ids=ids, use_cache=False, return_dict=True).last_hidden_state
    if hidden.shape[-1] != linear.in_features:
        return "it transforms the hidden states before its head"
    # Amplified, so that a cap shows even where the logits are far below it.
    gain = 100 / linear(hidden).abs().max().clamp(min=1e-6)
    with linear.register_forward_hook(lambda _module, _inputs, products: products * gain):
        expected = model(input_ids=ids, use_cache=False, return_dict=True).logits
        found = VocabularyHead.of(model).finish_(linear(hidden))
    return None if _agree(found, expected) else "it computes its logits in a way of its own"


def _why_not_packed(model: PreTrainedModel) -> str | None:
    others = set(getattr(model.config.get_text_config(), "layer_types", None) or ()) - _PACKABLE_LAYERS
    if others:
        return f"it has {' and '.join(sorted(others))} layers"
    if not model.is_backend_compatible():
        return "it takes no custom attention function"
    rows = _probe_rows(model)
    model.set_attn_implementation("eager")
    ids = torch.tensor(np.stack(rows), device=model.device).long()
    expected = model.base_model(input_ids=ids, use_cache=False, return_dict=True).last_hidden_state
    tree = PrefixTree(rows)
    ids, positions, paths = (
        torch.tensor(array, device=model.device) for array in (tree.ids, tree.positions, np.stack(tree.paths))
    )
    use_custom_attention(model)
    try:
        found = run_backbone(model, ids, positions, TreeAttention(tree, model.device))[paths]
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Whatever a model's own code raises, the padded route is the answer.
        return f"it fails with a custom attention function ({type(error).__name__}: {error})"
    return None if _agree(found, expected) else "its results change when rows are packed"
