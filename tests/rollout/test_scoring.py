from litpost import ChatData
from litpost.callbacks import Evaluate
from litpost.data.examples import as_prompt_row
from tests.support import chat, env_grpo, fit, prompts


def test_the_validation_batch_changes_no_episode():
    def rewards(size):
        module, sampled = env_grpo(), Evaluate(temperature=1.0, samples=2)
        fit(module, ChatData(prompts(2), prompts(7), batch_size=2, validation_batch_size=size), 1, [sampled])
        return {
            name: float(each)
            for name, each in module.trainer.callback_metrics.items()
            if "val/" in name and "reward" in name
        }

    found = rewards(2)
    assert {"val/reward", "val/eval/reward"} <= set(found)
    assert found == rewards(64)


def test_a_null_completion_is_no_reference():
    row = {"prompt": None, "completion": None, "messages": chat("Q", "A")}
    assert as_prompt_row(row)["completion"] == "A"
