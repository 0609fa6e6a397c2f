"""litpost with its default adapter, which each rollout merges anew."""

from functools import partial

from benchmarks.contenders import with_litpost

sampling = partial(with_litpost.sampling, lora=True)
