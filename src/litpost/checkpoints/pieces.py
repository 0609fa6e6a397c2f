"""Tensors that were saved as shards, read back for any number of ranks."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


class Pieces:
    """A tensor as runs of its rows, which stay on disk until they are asked for."""

    def __init__(self, parts: list[Tensor]) -> None:
        self.parts = parts
        self.shape = torch.Size([sum(map(len, parts)), *parts[0].shape[1:]])

    def __getitem__(self, rows: slice) -> Tensor:
        start, stop, _ = rows.indices(self.shape[0])
        taken = []
        for part in self.parts:
            taken.append(part[max(start, 0) : max(stop, 0)])
            start, stop = start - len(part), stop - len(part)
        return torch.cat(taken)


def joined(stored: Any) -> Any:
    return stored[:] if isinstance(stored, Pieces) else stored


def placed_like(weight: Tensor, stored: Any) -> Any:
    """A stored weight or piece of optimizer state, sharded as `weight` is if it has that shape."""
    if isinstance(stored, DTensor) or not isinstance(stored, Tensor | Pieces):
        return stored
    if not isinstance(weight, DTensor) or stored.shape != weight.shape:
        return joined(stored).clone()
    mesh, rows = weight.device_mesh, None
    if weight.placements[0].is_shard():
        size = -(-len(weight) // mesh.size())
        rows = stored[mesh.get_local_rank() * size : (mesh.get_local_rank() + 1) * size]
    local = (joined(stored) if rows is None else rows).to(weight.device, copy=True)
    return DTensor.from_local(local, mesh, weight.placements, shape=weight.shape, stride=weight.stride())
