import torch
from hypothesis import given
from hypothesis import strategies as st

from litpost.objectives import LeaveOneOut
from litpost.objectives.values import generalised_advantages, whitened


@given(st.lists(st.integers(1, 6), min_size=1, max_size=5), st.floats(0, 1), st.floats(0, 1))
def test_advantages_are_the_discounted_sum_of_each_episodes_own_errors(lengths, gamma, lambda_):
    rewards, values = torch.randn(2, sum(lengths), generator=torch.Generator().manual_seed(0)).double()
    expected = []
    for reward, value in zip(rewards.split(lengths), values.split(lengths), strict=True):
        errors = [reward[at] + gamma * [*value, 0][at + 1] - value[at] for at in range(len(reward))]
        expected += [
            sum((gamma * lambda_) ** gap * error for gap, error in enumerate(errors[at:]))
            for at in range(len(errors))
        ]
    torch.testing.assert_close(
        generalised_advantages(rewards, values, lengths, gamma, lambda_), torch.stack(expected)
    )


def test_whitening_one_value_or_equal_ones_gives_zeros():
    assert not whitened(torch.tensor([3.0])).any() and not whitened(torch.ones(5)).any()


def test_leaving_one_out_skips_unscored_samples():
    nan = torch.nan
    rewards = torch.tensor([[1, nan, 2, 6], [nan, 5, nan, nan], [0.2] * 4, [nan] * 4], dtype=torch.float64)
    assert LeaveOneOut()(rewards).tolist() == [[-3, 0, -1.5, 4.5], [0] * 4, [0] * 4, [0] * 4]
