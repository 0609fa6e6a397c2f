"""Short names for weights, by their values."""

from collections.abc import Iterable

import torch
import xxhash
from torch import Tensor


def weights_digest(weights: Iterable[tuple[str, Tensor]]) -> str:
    """The same in any order, on any device, and in any type that holds the values exactly."""
    digest = xxhash.xxh3_128()
    for name, weight in sorted(weights, key=lambda pair: pair[0]):
        digest.update(f"{name}{tuple(weight.shape)}".encode())
        digest.update(weight.detach().to("cpu", torch.float32).flatten().numpy().data)
    return digest.hexdigest()
