"""The working copies of a module's models, each built when it is first needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from transformers import PreTrainedModel

from litpost.models.backbone import Backbone
from litpost.models.language_model import LanguageModel
from litpost.models.sharding import Shards
from litpost.models.working_copy import Casts

BackboneT = TypeVar("BackboneT", bound=Backbone)


class Runners:
    def __init__(self, dtype: torch.dtype = torch.float32, shards: Shards | None = None) -> None:
        self.dtype = dtype
        self.shards = shards
        self.clear()

    def of(
        self, source: PreTrainedModel, kind: type[BackboneT], device: torch.device, **options: Any
    ) -> BackboneT:
        if source in self._built:
            runner, weights = self._built[source]
            if self.shards or (
                runner.device == device and list(map(id, source.parameters())) == list(map(id, weights))
            ):
                return runner
            self.clear()  # The model has moved, or its parameters have been replaced.
        if not self.shards:
            with torch.inference_mode(False):
                source.to(device)
        runner = kind(source, self._casts, shards=self.shards, **options)
        self._built[source] = runner, list(source.parameters())
        return runner

    def for_sampling(self, model: LanguageModel) -> LanguageModel:
        """`model`, or a gathered copy if it is sharded: ranks decode for different numbers of steps."""
        if not self.shards:
            return model
        return LanguageModel(self.shards.gathered_copy(model.source), self.dtype, route=model.route)

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Around `loss.backward()`. Gradients go straight to `grad`, past `torch.autograd.grad`."""
        self._casts.adds_in_place = True
        try:
            yield
        finally:
            self._casts.adds_in_place = False

    def weights_changed(self) -> None:
        """Call after anything changes a source's weights. The next use catches up."""
        self._casts.are_stale = True
        if self.shards:
            self.shards.weights_changed()

    def clear(self) -> None:
        self._casts = Casts(self.dtype)
        self._built: dict[PreTrainedModel, tuple[Any, list[torch.nn.Parameter]]] = {}

    def __reduce__(self) -> tuple[type, tuple[torch.dtype]]:
        return type(self), (self.dtype,)
