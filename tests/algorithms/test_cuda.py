import pytest
import torch

from litpost.graders import RewardModel
from tests.algorithms.rank_scenarios import TRAINING
from tests.support import fit, ppo, prompts, reward_modeling

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"),
    pytest.mark.filterwarnings("error:CUDA graphs cannot be used"),
]


@pytest.mark.parametrize("name", TRAINING)
def test_cuda_agrees_with_the_cpu(name):
    on_cpu, on_cuda = (TRAINING[name](accelerator=each) for each in ("cpu", "cuda"))
    assert on_cuda.sampled_ids == on_cpu.sampled_ids
    torch.testing.assert_close(on_cuda.weights, on_cpu.weights, atol=1e-4, rtol=0)
    assert TRAINING[name](accelerator="cuda", precision="bf16-mixed").weights.isfinite().all()


def test_a_reward_model_grades_on_cuda_as_on_the_cpu():
    reward_modeling().export("reward")
    on_cpu, on_cuda = (
        fit(ppo(graders=[RewardModel("reward")], critic="reward"), prompts(), steps=1, accelerator=each)
        for each in ("cpu", "cuda")
    )
    assert on_cuda.series("train/reward") == pytest.approx(on_cpu.series("train/reward"), abs=1e-4)
