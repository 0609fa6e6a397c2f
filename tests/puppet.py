from contextlib import nullcontext

from litpost.sampling import Completion


class Puppet:
    """A sampler that says what it is told to, a turn at a time. No random model would call a tool."""

    def __init__(self, turns):
        self.turns = iter(turns)

    def session(self, rows):
        return nullcontext()

    def sample(self, requests, rules):
        ids = next(self.turns)
        return [Completion(list(ids), [0.0] * len(ids), ids[-1] in rules.stop_ids) for _ in requests]
