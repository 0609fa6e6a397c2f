import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from litpost import UsageError
from litpost.sampling import SamplingRules
from litpost.sampling.choice import choose


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1.0, None, 1.0), (0.5, None, 1.0), (1.0, 7, 1.0), (1.0, None, 0.5), (4.0, None, 0.95), (0.7, 20, 0.8)],
)
def test_draws_follow_the_distribution_that_transformers_defines(temperature, top_k, top_p):
    random, draws = torch.Generator().manual_seed(0), 20_000
    logits = 2 * torch.randn(1, 700, generator=random)
    warped = TemperatureLogitsWarper(temperature)(None, logits)
    full = warped.log_softmax(-1)[0]
    warped = TopKLogitsWarper(top_k)(None, warped) if top_k else warped
    expected = TopPLogitsWarper(top_p)(None, warped).softmax(-1)[0] * draws

    rules = SamplingRules(1, temperature, top_k, top_p)
    tokens, log_probs = choose(logits.repeat(draws, 1), torch.rand(draws, 2, generator=random), rules)
    counts = tokens.bincount(minlength=700)
    assert not counts[expected == 0].any()
    assert ((counts - expected).abs() <= 4.5 * expected.sqrt() + 2).all()
    torch.testing.assert_close(log_probs, full[tokens])


@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-24])
def test_the_ends_of_the_unit_interval_never_draw_an_excluded_token(uniform):
    logits = torch.zeros(1, 600)
    logits[0, [300, 301]] = 5.0
    tokens, _ = choose(logits, torch.full((1, 2), uniform), SamplingRules(1, top_k=2))
    assert tokens.item() == (300 if uniform == 0 else 301)


@pytest.mark.parametrize(
    "option", [{"top_p": 0}, {"top_k": -1}, {"temperature": -1}, {"stop_strings": ("",)}]
)
def test_impossible_rules_are_refused(option):
    with pytest.raises(UsageError):
        SamplingRules(8, **option)
