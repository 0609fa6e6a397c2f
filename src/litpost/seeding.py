"""Randomness as a function of the run's seed, so that no generator state is ever saved or shared."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import numpy as np
import torch

Seed = tuple[int, ...]


class Purpose(IntEnum):
    """Keeps the streams of one run apart. The values are part of what makes a run repeatable."""

    ROW_ORDER = 0
    MINIBATCHES = 1
    ROLLOUT = 2
    VALIDATION = 3
    GENERATION = 4
    RESAMPLING = 5
    NEW_WEIGHTS = 6
    DROPOUT = 7
    MASKS = 8
    RESETS = 9
    MIXTURE = 10


def run_seed() -> int:
    """The one given to Lightning's `seed_everything`, or 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def derive_seed(purpose: Purpose, *keys: int) -> Seed:
    return (run_seed(), purpose, *keys)


def generator(seed: Seed) -> np.random.Generator:
    # As a spawn key, (1, 2) and (1, 2, 0) differ; as entropy they would not.
    return np.random.default_rng(np.random.SeedSequence(seed[0], spawn_key=seed[1:]))


def torch_seed(seed: Seed) -> int:
    return int(generator(seed).integers(2**63))


@contextmanager
def seeded_torch(seed: Seed) -> Iterator[None]:
    """For libraries that draw from torch's global generator, which is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(torch_seed(seed))
        yield
