"""From a pack to the hidden state before each of its trained tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from transformers import PreTrainedModel

from litpost.data import Pack
from litpost.models.attention import run_backbone, use_custom_attention
from litpost.models.roles import refuse_reactive
from litpost.models.routes import Route, find_route
from litpost.models.sharding import Shards
from litpost.models.tree_attention import TreeAttention
from litpost.models.working_copy import Casts, WorkingCopy


class Backbone:
    """Runs a Transformers model by the fastest route that gives its own results.

    Args:
        source: The model, which is left as it is.
        dtype: The compute type; or `Casts` to it, which models that share weights can share.
        shards: Where to shard the model, if it is to be.
        route: The model's route, if that is known.

    Attributes:
        packed: Whether packs run as prefix trees, and not as padded rows.
    """

    def __init__(
        self,
        source: PreTrainedModel,
        dtype: torch.dtype | Casts,
        activation_checkpointing: bool = False,
        dropout: bool = False,
        shards: Shards | None = None,
        route: Route | None = None,
    ) -> None:
        refuse_reactive(source)
        self.source = source
        self._casts = dtype if isinstance(dtype, Casts) else Casts(dtype)
        self.dtype = self._casts.dtype
        self.device = shards.device if shards else source.device
        self.dropout = dropout
        self.route = route or _announced_route(source)
        self.packed = not self.route.why_padded and not dropout  # A shared prefix would share its dropout.
        self._copy = WorkingCopy(source, self._casts)
        if self.packed:
            use_custom_attention(self._copy.model)
        if activation_checkpointing:
            self._copy.checkpoint_layers()
        if shards:
            shards.shard(source, self._copy)

    @contextmanager
    def running(self) -> Iterator[PreTrainedModel]:
        """The working copy, up to date."""
        self._casts.catch_up()
        model = self._copy.model
        if self.dropout:
            model.train(torch.is_grad_enabled())
        # Autocast would only add casts, except that some older models mix types and rely on it.
        needs_autocast = not self.packed and self.dtype != torch.float32
        half = self.dtype if needs_autocast else None
        with torch.autocast(self.device.type, half, enabled=needs_autocast, cache_enabled=False):
            yield model

    def states(self, pack: Pack) -> Tensor:
        """[trained tokens, width]. For a model that must use its own head, these are the logits."""
        with self.running() as model:
            return self._copy.call(partial(self._run_tree if self.packed else self._run_padded, model, pack))

    def _run_tree(self, model: PreTrainedModel, pack: Pack) -> Tensor:
        tree = pack.tree
        attention = TreeAttention(tree, self.device)
        hidden = run_backbone(model, pack.tensor(tree.ids), pack.tensor(tree.positions), attention)
        nodes = [
            path[each.target_positions - 1] for path, each in zip(tree.paths, pack.sequences, strict=True)
        ]
        return hidden.index_select(0, pack.tensor(np.concatenate(nodes)))

    def _run_padded(self, model: PreTrainedModel, pack: Pack) -> Tensor:
        """No token sees the padding on its right."""
        width = max(len(sequence.inputs) for sequence in pack.sequences)
        ids, mask = np.zeros((2, len(pack.sequences), width), dtype=np.int64)
        for row, sequence in enumerate(pack.sequences):
            ids[row, : len(sequence.inputs)] = sequence.inputs
            mask[row, : max(len(sequence.inputs), 1)] = 1
        states = self.route.padded_states(model, pack.tensor(ids), pack.tensor(mask))
        places = [row * width + each.target_positions - 1 for row, each in enumerate(pack.sequences)]
        return states.flatten(0, 1).index_select(0, pack.tensor(np.concatenate(places)))


def _announced_route(source: PreTrainedModel) -> Route:
    with torch.autocast(source.device.type, enabled=False):
        route = find_route(source)
    name = type(source).__name__
    if route.why_padded:
        rank_zero_warn(f"{name} takes the slower padded route, because {route.why_padded}.")
    if getattr(source.config.get_text_config(), "output_router_logits", False):
        rank_zero_warn(f"The config of {name} asks for a router loss, which litpost does not add.")
    return route
