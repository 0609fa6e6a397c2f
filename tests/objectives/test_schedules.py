import math

import pytest
import torch
from transformers import get_scheduler

from litpost import UsageError
from litpost.objectives import Constant, Cosine, InverseSqrt, Linear, StableDecay


def rates(schedule, total):
    return [schedule(step, total) for step in range(total)]


@pytest.mark.parametrize(("name", "schedule"), [("cosine", Cosine), ("linear", Linear)])
def test_decay_matches_transformers(name, schedule):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    [peer] = get_scheduler(name, optimizer, num_warmup_steps=4, num_training_steps=20).lr_lambdas
    assert rates(schedule(warmup=4, floor=0), 20)[4:] == pytest.approx([peer(step) for step in range(4, 20)])


def test_the_default_warms_up_for_a_tenth_and_ends_at_a_tenth():
    assert [Cosine()(step, 100) for step in (0, 4, 9, 55, 100)] == pytest.approx([0.1, 0.5, 1, 0.55, 0.1])
    assert rates(Cosine(), 30)[:3] == pytest.approx([1 / 3, 2 / 3, 1])


def test_the_other_shapes():
    assert rates(Constant(warmup=2), 4) == [0.5, 1, 1, 1]
    assert [InverseSqrt(warmup=4)(step, math.inf) for step in (3, 15, 63)] == [1, 0.5, 0.25]
    assert rates(StableDecay(warmup=0, floor=0, decay=0.5), 8) == [1, 1, 1, 1, 1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize("schedule", [Cosine(floor=0), Linear(floor=0), StableDecay(floor=0), InverseSqrt()])
@pytest.mark.parametrize("total", [1, 2, 3, 50])
def test_no_step_is_wasted_and_the_peak_is_reached(schedule, total):
    assert min(rates(schedule, total)) > 0 and max(rates(schedule, total)) == 1


def test_an_ambiguous_warmup_is_refused():
    with pytest.raises(UsageError, match="fraction below 1 or a whole number"):
        Cosine(warmup=1.5)
