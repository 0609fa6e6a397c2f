import asyncio
from functools import partial

import numpy as np
import pytest
import torch
from trl.rewards import think_format_reward

from litpost.errors import RowError, UsageError
from litpost.graders import ExactMatch, GraderError, Panel

KEYWORDS = {"completions": ["a", "bb", "ccc"], "answer": ["a", "x", None]}


def length(completions, scale=1):
    return [scale * len(completion) for completion in completions]


async def later_length(completions, **_):
    await asyncio.sleep(0)
    return length(completions)


def test_the_reward_is_the_weighted_sum_of_the_scores_given():
    panel = Panel([ExactMatch(), later_length, partial(length, scale=2)], [10, 1, 0.5])
    scores = panel.scores(KEYWORDS)
    np.testing.assert_array_equal(scores, [[1, 1, 2], [0, 2, 4], [np.nan, 3, 6]])
    assert panel.rewards(scores).tolist() == [12, 4, 6]


def test_a_grader_without_weight_does_not_turn_unscored_into_zero():
    panel = Panel([ExactMatch(), length], [1, 0])
    np.testing.assert_array_equal(panel.rewards(panel.scores(KEYWORDS)), [1, 0, np.nan])


def test_each_grader_has_a_name_of_its_own():
    panel = Panel([length, partial(length, scale=2), lambda completions: [], ExactMatch()])
    assert list(panel.members) == ["length", "length_2", "lambda", "ExactMatch"]


def test_async_graders_run_together_on_one_loop_even_inside_another():
    meeting, loops = asyncio.Barrier(2), set()

    async def waits_for_the_other(completions):
        loops.add(asyncio.get_running_loop())
        await asyncio.wait_for(meeting.wait(), 30)
        return length(completions)

    async def notebook():
        return Panel([waits_for_the_other] * 2).scores(KEYWORDS)

    for _ in range(2):
        assert asyncio.run(notebook()).tolist() == [[1, 1], [2, 2], [3, 3]]
    assert len(loops) == 1


def test_a_reward_function_from_trl_works_unchanged():
    completions = [[{"role": "assistant", "content": text}] for text in ("<think>Hm</think>Yes", "Yes")]
    assert Panel([think_format_reward]).scores({"completions": completions}).tolist() == [[1], [0]]


@pytest.mark.parametrize(
    "result",
    [
        np.array([1, 0, 1]),
        torch.tensor([1.0, 0, 1]),
        torch.tensor([[1.0], [0], [1]]),
        (True, False, np.True_),
    ],
)
def test_arrays_and_booleans_are_scores(result):
    assert Panel([lambda: result]).scores(KEYWORDS)[:, 0].tolist() == [1, 0, 1]


def fails(completions):
    raise KeyError("gone")


async def fails_later(completions):
    raise TimeoutError("too slow")


@pytest.mark.parametrize(
    ("grader", "message"),
    [
        (fails, r"fails raised KeyError: 'gone' .*test_panel.py, line"),
        (fails_later, "fails_later raised TimeoutError: too slow"),
        (lambda: [1.0], "1 scores for 3 completions"),
        (lambda: 1.0, "list of scores, not float"),
        (lambda: {1, 2, 3}, "list of scores, not set"),
        (lambda completions: completions[0][0]["content"], "gives string completions"),
        (lambda: None, "list of scores, not NoneType"),
        (lambda: ["1", 0, 0], "returned '1'"),
        (lambda: [np.inf, 0, 0], "returned inf"),
    ],
)
def test_a_failure_is_raised_and_is_never_a_zero(grader, message):
    with pytest.raises(GraderError, match=message):
        Panel([length, grader]).scores(KEYWORDS)


def test_a_grader_cannot_edit_the_data():
    def appends(prompts):
        prompts[0].append({"role": "assistant", "content": "mine"})
        return [len(prompt) for prompt in prompts]

    prompt = [{"role": "user", "content": "Hi"}]
    assert Panel([appends]).scores({"prompts": [prompt] * 2, "completions": ["", ""]}).tolist() == [[2], [1]]
    assert len(prompt) == 1


def test_a_grader_cannot_edit_anothers_columns():
    def reverses(answer):
        answer.reverse()
        return [0, 0, 0]

    np.testing.assert_array_equal(Panel([reverses, ExactMatch()]).scores(KEYWORDS)[:, 1], [1, 0, np.nan])


def test_mistakes_are_found_before_training():
    with pytest.raises(RowError, match="takes 'solution', which is neither"):
        Panel([lambda completions, solution, **_: []]).check({"answer": 1})
    with pytest.raises(UsageError, match="Pass an instance"):
        Panel([ExactMatch])
