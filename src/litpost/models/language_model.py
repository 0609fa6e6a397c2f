"""From a pack to the log-probabilities of its trained tokens."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from transformers import PreTrainedModel

from litpost.data import Pack
from litpost.models.attention import run_backbone, use_custom_attention
from litpost.models.head import TokenScores, VocabularyHead
from litpost.models.routes import find_route
from litpost.models.tree_attention import TreeAttention
from litpost.models.working_copy import WorkingCopy


class LanguageModel:
    """Runs a Transformers model by the fastest route that gives its own results.

    Attributes:
        packed: Whether packs run as prefix trees, and not as padded rows.
        head: The sliced vocabulary head, or None if the model must compute its logits itself.
    """

    def __init__(
        self,
        source: PreTrainedModel,
        dtype: torch.dtype,
        activation_checkpointing: bool = False,
        dropout: bool = False,
    ) -> None:
        self.dtype = dtype
        self.device = source.device
        self.dropout = dropout
        with torch.autocast(self.device.type, enabled=False):
            route = find_route(source)
        name = type(source).__name__
        if route.why_padded:
            rank_zero_warn(f"{name} takes the slower padded route, because {route.why_padded}.")
        if getattr(source.config.get_text_config(), "output_router_logits", False):
            rank_zero_warn(f"The config of {name} asks for a router loss, which litpost does not add.")
        self.packed = not route.why_padded and not dropout  # A shared prefix would share its dropout.
        self._copy = WorkingCopy(source, dtype)
        self._weights = list(source.parameters())
        self._is_stale = False
        self.head = None if route.own_head else VocabularyHead.of(self._copy.model)
        if self.packed:
            use_custom_attention(self._copy.model)
        if activation_checkpointing:
            self._copy.checkpoint_layers()

    def runs(self, source: PreTrainedModel) -> bool:
        """False once the source has moved or its parameters have been replaced."""
        return source.device == self.device and list(map(id, source.parameters())) == list(
            map(id, self._weights)
        )

    def weights_changed(self) -> None:
        """Call after anything changes the source's weights. The next use catches up."""
        self._is_stale = True

    @contextmanager
    def running(self) -> Iterator[PreTrainedModel]:
        """The working copy, up to date."""
        if self._is_stale:
            self._copy.refresh()
            self._is_stale = False
        model = self._copy.model
        if self.dropout:
            model.train(torch.is_grad_enabled())
        # Autocast would only add casts, except that some older models mix types and rely on it.
        needs_autocast = not self.packed and self.dtype != torch.float32
        half = self.dtype if needs_autocast else None
        with torch.autocast(self.device.type, half, enabled=needs_autocast, cache_enabled=False):
            yield model

    def scores(self, pack: Pack, temperature: float = 1.0) -> TokenScores:
        with self.running() as model:
            states = self._run_tree(model, pack) if self.packed else self._run_padded(model, pack)
            if self.head is not None:
                return self.head.scores(states, pack.targets, temperature)
            log_probs = (states.float() / temperature).log_softmax(-1)
            chosen = log_probs.gather(1, pack.targets[:, None])[:, 0]
            return TokenScores(chosen, chosen == log_probs.amax(-1))

    def log_probs(self, pack: Pack, temperature: float = 1.0) -> Tensor:
        return self.scores(pack, temperature).log_probs

    def _run_tree(self, model: PreTrainedModel, pack: Pack) -> Tensor:
        """The hidden state before each trained token."""
        tree = pack.tree
        attention = TreeAttention(tree, self.device)
        hidden = run_backbone(model, pack.tensor(tree.ids), pack.tensor(tree.positions), attention)
        nodes = [
            path[each.target_positions - 1] for path, each in zip(tree.paths, pack.sequences, strict=True)
        ]
        return hidden.index_select(0, pack.tensor(np.concatenate(nodes)))

    def _run_padded(self, model: PreTrainedModel, pack: Pack) -> Tensor:
        """The same, or the logits if the head is the model's own. No token sees the padding on its right."""
        width = max(len(sequence.inputs) for sequence in pack.sequences)
        ids, mask = np.zeros((2, len(pack.sequences), width), dtype=np.int64)
        for row, sequence in enumerate(pack.sequences):
            ids[row, : len(sequence.inputs)] = sequence.inputs
            mask[row, : max(len(sequence.inputs), 1)] = 1
        module = model if self.head is None else model.base_model
        output = module(
            input_ids=pack.tensor(ids), attention_mask=pack.tensor(mask), use_cache=False, return_dict=True
        )
        states = output.logits if self.head is None else output.last_hidden_state
        places = [row * width + each.target_positions - 1 for row, each in enumerate(pack.sequences)]
        return states.flatten(0, 1).index_select(0, pack.tensor(np.concatenate(places)))
