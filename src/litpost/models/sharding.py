"""Weights spread over ranks with FSDP2.

FSDP wraps the working copies. For the length of a run the user's models hold the same shards as their
parameters, which is what the optimizer and checkpoints see. Their whole weights wait on the host.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from transformers import PreTrainedModel

from litpost.models.copies import copy_with
from litpost.models.working_copy import WorkingCopy, fp32_weights, layers_of


class Shards:
    """The sharded state of one run's models. All ranks must make the same calls."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        assert dist.group.WORLD is not None
        # Not a group of its own, which `Ranks.leave_together` would not cover.
        self._mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)
        self._roots: list[Any] = []
        self._replicas: dict[nn.Parameter, nn.Parameter] = {}
        self._set_aside: dict[nn.Module, dict[str, Any]] = {}

    def shard(self, source: PreTrainedModel, copy: WorkingCopy) -> None:
        """Shards a working copy of `source`, a layer at a time, and lends `source` the result."""
        modules = list(zip(source.modules(), copy.model.modules(), strict=True))
        # FSDP casts all that it wraps, and cannot split a scalar.
        unwrapped = fp32_weights(source, self.dtype) | {each for each in source.parameters() if not each.ndim}
        # New parameters, because FSDP moves those that it is given.
        fresh = {
            weight: self._replica(weight)
            if weight in unwrapped
            else nn.Parameter(
                weight.to(weight.dtype if weight.requires_grad else self.dtype), weight.requires_grad
            )
            for weight in source.parameters()
        }
        for original, module in modules:
            module._parameters = _LocalReplicas(
                {name: fresh.get(weight) for name, weight in original._parameters.items()}  # type: ignore[arg-type]
            )
        ignored = {fresh[weight] for weight in unwrapped}
        del fresh
        policy = MixedPrecisionPolicy(self.dtype, torch.float32, cast_forward_inputs=False)
        root = _Root(copy.model)
        for module in (*reversed(layers_of(copy.model)), root):
            fully_shard(module, mesh=self._mesh, mp_policy=policy, ignored_params=ignored)
        for original, module in modules:
            self._lend(original, dict(module._parameters.items()))
        copy.call = root
        self._roots.append(root)

    def replicate_rest(self, owner: nn.Module) -> None:
        """Trained weights outside the backbones, such as a value head, stay whole on every rank."""
        for module in owner.modules():
            if module not in self._set_aside:
                weights = module._parameters.items()
                self._lend(
                    module, {name: None if each is None else self._replica(each) for name, each in weights}
                )

    def finish_gradients(self, weights: list[nn.Parameter]) -> None:
        """Gives unused weights a zero gradient, and averages those that FSDP does not."""
        for weight in weights:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            if _is_replica(weight):
                dist.all_reduce(weight.grad.to_local().div_(self._mesh.size()))  # type: ignore[attr-defined]

    def weights_changed(self) -> None:
        """A root keeps its gathered weights after a forward pass that has no backward."""
        for root in self._roots:
            root.reshard()

    def gathered_copy(self, source: PreTrainedModel) -> PreTrainedModel:
        """On the device and in the compute type. An adapter stays in fp32, to be merged in that."""
        kept = fp32_weights(source, self.dtype)
        kept |= {weight for name, weight in source.named_parameters() if ".lora_" in name}

        def gather(weight: nn.Parameter) -> nn.Parameter:
            return nn.Parameter(whole(weight if weight in kept else weight.to(self.dtype)), False)

        with torch.inference_mode(False), torch.no_grad():
            return copy_with(source, gather).to(self.device)

    def unshard(self) -> None:
        """Gives the models their whole weights back, as they are now."""
        with torch.inference_mode(False), torch.no_grad():
            updated = {
                original: module._parameters.get(name)
                for module, originals in self._set_aside.items()
                for name, original in originals.items()
                if original is not None and original.requires_grad
            }
            for original, shard in updated.items():
                original.copy_(whole(shard))  # type: ignore[arg-type]
        self._swap()

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        self.unshard()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for module, others in self._set_aside.items():
            module._parameters, self._set_aside[module] = others, module._parameters

    def _lend(self, module: nn.Module, weights: dict[str, Any]) -> None:
        self._set_aside[module], module._parameters = module._parameters, _LocalReplicas(weights)

    def _replica(self, weight: nn.Parameter) -> nn.Parameter:
        """A `DTensor` too, because an optimizer cannot mix those with plain tensors."""
        if weight not in self._replicas:
            local = weight.detach().to(self.device, copy=True)
            replica = DTensor.from_local(local, self._mesh, [Replicate()])
            self._replicas[weight] = nn.Parameter(replica, weight.requires_grad)
        return self._replicas[weight]


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor that may be sharded."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _is_replica(weight: Any) -> bool:
    return isinstance(weight, DTensor) and weight.placements[0].is_replicate()


class _LocalReplicas(dict):
    """A module's parameters, in which `module.weight` reads a replica as a plain tensor."""

    def __getitem__(self, name: str) -> Tensor | None:
        weight = super().__getitem__(name)
        return weight.to_local() if _is_replica(weight) else weight


class _Root(nn.Module):
    """FSDP gathers the embeddings and the head only within a forward pass of the outermost module."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Any]) -> Any:
        # FSDP warns of results that are views.
        return apply_to_collection(
            function(), Tensor, lambda each: each if each._base is None else each.clone()
        )
