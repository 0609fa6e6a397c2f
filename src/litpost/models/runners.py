"""The working copies of a module's models, each built when it is first needed."""

from typing import Any, TypeVar

import torch
from transformers import PreTrainedModel

from litpost.models.backbone import Backbone
from litpost.models.working_copy import Casts

BackboneT = TypeVar("BackboneT", bound=Backbone)


class Runners:
    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        self.dtype = dtype
        self.clear()

    def of(
        self, source: PreTrainedModel, kind: type[BackboneT], device: torch.device, **options: bool
    ) -> BackboneT:
        if source in self._built:
            runner, weights = self._built[source]
            if runner.device == device and list(map(id, source.parameters())) == list(map(id, weights)):
                return runner
            self.clear()  # The model has moved, or its parameters have been replaced.
        with torch.inference_mode(False):
            source.to(device)
        self._built[source] = kind(source, self._casts, **options), list(source.parameters())
        return self._built[source][0]

    def weights_changed(self) -> None:
        """Call after anything changes a source's weights. The next use catches up."""
        self._casts.are_stale = True

    def clear(self) -> None:
        self._casts = Casts(self.dtype)
        self._built: dict[PreTrainedModel, tuple[Any, list[torch.nn.Parameter]]] = {}

    def __reduce__(self) -> tuple[type, tuple[torch.dtype]]:
        return type(self), (self.dtype,)
