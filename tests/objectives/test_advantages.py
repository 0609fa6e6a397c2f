import statistics
from math import nan

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from litpost.objectives import GroupRelative


@given(st.lists(st.sampled_from([None, -3.0, 0.0, 0.2, 1.0, 50.0]), min_size=2, max_size=9), st.booleans())
def test_advantages_follow_the_formula_over_the_scored_samples(rewards, scale):
    scored = [reward for reward in rewards if reward is not None]
    expected = [0.0] * len(rewards)
    if len(scored) > 1:
        mean, spread = statistics.mean(scored), statistics.stdev(scored) + 1e-4 if scale else 1
        expected = [0.0 if reward is None else (reward - mean) / spread for reward in rewards]
    given_rewards = torch.tensor([[nan if each is None else each for each in rewards]], dtype=torch.float64)
    assert GroupRelative(scale)(given_rewards)[0].tolist() == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("reward", [0.1, 0.2, 1 / 3])
def test_constant_groups_get_exactly_zero(reward, dtype):
    for size in range(2, 17):
        assert not GroupRelative(epsilon=0)(torch.full((2, size), reward, dtype=dtype)).any()


def test_unscored_samples_do_not_shift_their_siblings():
    rewards = torch.tensor([[1, nan, 1, 1], [nan, nan, nan, nan], [nan, 5, nan, nan]])
    assert torch.equal(GroupRelative()(rewards), torch.zeros(3, 4))
