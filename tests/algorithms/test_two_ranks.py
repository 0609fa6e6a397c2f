import numpy as np
import pytest
import torch

from tests.algorithms.rank_scenarios import FAMILY, OTHERS, TRAINING, VALIDATION, on_two_ranks
from tests.processes import on_ranks
from tests.support import assert_close_in_norm, assert_runs_agree


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """What each of two real DDP processes saw."""
    return on_ranks(2, on_two_ranks, folder=tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", TRAINING)
def test_two_ranks_train_as_one_does(name, ranks):
    alone = TRAINING[name]()
    assert len(alone.metrics) == 3 and any(gradient.any() for gradient in alone.gradients)
    for results in ranks:
        assert_runs_agree(results[name], alone)


@pytest.mark.parametrize("name", FAMILY)
def test_the_micro_batch_budget_changes_nothing(name):
    assert_runs_agree(FAMILY[name](budget=1), FAMILY[name](budget=10_000))


@pytest.mark.parametrize("name", VALIDATION)
def test_two_ranks_validate_as_one_does(name, ranks):
    alone = VALIDATION[name]()
    for results in ranks:
        assert results[name] == pytest.approx(alone, rel=1e-5)


def test_each_row_counts_once_whichever_rank_logs_it(ranks):
    metrics = ranks[0]["grpo-7"]
    assert metrics["val/reward/logs_by_level"] == pytest.approx(np.mean(range(7)))
    assert [metrics[f"val/graders/level_{level}"] for level in range(7)] == [10 * level for level in range(7)]


def test_the_samples_of_one_prompt_differ_across_ranks(ranks):
    for samples in ranks[0]["grpo-one-prompt"].sampled_ids:
        assert len({tuple(ids) for ids in samples}) == 4


def test_an_update_with_nothing_left_still_steps(ranks):
    gradients = ranks[1]["grpo-idle-rank"].gradients
    assert len(gradients) == 3 * 9 and not all(gradient.any() for gradient in gradients)


def test_mixed_precision_gradients_are_reduced(ranks):
    assert torch.equal(ranks[0]["bf16"].weights, ranks[1]["bf16"].weights)
    assert_close_in_norm(ranks[0]["bf16"].gradients[0], OTHERS["bf16"]().gradients[0], 2e-2)


def test_every_rank_can_load_an_export_at_once(ranks):
    assert [results["export"] for results in ranks] == [True, True]
