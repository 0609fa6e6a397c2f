"""From a pack to the hidden state before each of its trained tokens."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from transformers import PreTrainedModel

from litpost.data import Demonstration, Pack, TokenSequence
from litpost.data.sequences import Ids
from litpost.errors import require
from litpost.models import compiling
from litpost.models.attention import backbone_output, use_custom_attention
from litpost.models.loading import rope_switch
from litpost.models.roles import refuse_reactive
from litpost.models.routes import Route, find_route
from litpost.models.sharding import Shards
from litpost.models.shortcuts import use_shortcuts
from litpost.models.tree_attention import TreeAttention
from litpost.models.working_copy import Casts, WorkingCopy


@dataclass(frozen=True, eq=False)
class _ReadTo(TokenSequence):
    length: int

    @cached_property
    def inputs(self) -> Ids:
        return self.ids[: self.length]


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
        compile_layers: bool = False,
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
        self.is_compiled = compile_layers
        require(
            self.packed or not compile_layers,
            f"compile_layers cannot apply: {type(source).__name__} takes the padded route.",
        )
        self._rope_switch = rope_switch(source)
        self._router_logits: list[Tensor] | None = None
        self._copy = WorkingCopy(source, self._casts)
        if self.packed:
            use_custom_attention(self._copy.model)
            (compiling.compile_layers if compile_layers else use_shortcuts)(self._copy.model)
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
        is_past = [self._read_length(each) > (self._rope_switch or math.inf) for each in pack.sequences]
        if not any(is_past):
            return self._states(pack)
        found: dict[int, Tensor] = {}
        for side in sorted(set(is_past)):  # Each with the frequencies that it would have alone.
            own = {index: each for index, each in enumerate(pack.sequences) if is_past[index] == side}
            whole = [_ReadTo(each.ids, each.trained, self._read_length(each)) for each in own.values()]
            states = self._states(Pack([Demonstration(list(whole))], pack.device))
            found |= zip(own, states.split([each.target_count for each in own.values()]), strict=True)
        return torch.cat([found[index] for index in sorted(found)])

    def _read_length(self, sequence: TokenSequence) -> int:
        """What plain Transformers would be given. A scored sequence ends in a stand-in."""
        return len(sequence.ids) - (self.source.get_output_embeddings() is None)

    def _states(self, pack: Pack) -> Tensor:
        with self.running() as model:
            return self._copy.call(partial(self._run_tree if self.packed else self._run_padded, model, pack))

    @contextmanager
    def noting_router_logits(self) -> Iterator[list[Tensor]]:
        """Collects a mixture of experts' router logits, of real tokens only."""
        self._router_logits = []
        try:
            yield self._router_logits
        finally:
            self._router_logits = None

    def _options(self) -> dict[str, bool]:
        return (
            {"output_router_logits": True}
            if self._router_logits is not None and torch.is_grad_enabled()
            else {}
        )

    def _note_router_logits(self, output: Any, real_tokens: Any = slice(None)) -> None:
        if self._router_logits is not None and self._options():
            require(
                getattr(output, "router_logits", None),
                "router_loss cannot apply: the model gives no router logits.",
            )
            self._router_logits += [each.flatten(0, -2)[real_tokens] for each in output.router_logits]

    def _run_tree(self, model: PreTrainedModel, pack: Pack) -> Tensor:
        tree = pack.tree
        attention = TreeAttention(tree, self.device)
        ids, positions = pack.tensor(tree.ids), pack.tensor(tree.positions)
        self._note_router_logits(
            output := backbone_output(model, ids, positions, attention, **self._options())
        )
        hidden = output.last_hidden_state[0]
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
        output = self.route.padded_output(model, pack.tensor(ids), pack.tensor(mask), **self._options())
        self._note_router_logits(output, pack.tensor(np.flatnonzero(mask)))
        states = self.route.states_in(output)
        places = [row * width + each.target_positions - 1 for row, each in enumerate(pack.sequences)]
        return states.flatten(0, 1).index_select(0, pack.tensor(np.concatenate(places)))


def _announced_route(source: PreTrainedModel) -> Route:
    with torch.autocast(source.device.type, enabled=False):
        route = find_route(source)
    name = type(source).__name__
    if route.why_padded:
        rank_zero_warn(f"{name} takes the slower padded route, because {route.why_padded}.")
    return route
