import asyncio
import contextlib
import pickle
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from trl.rewards import think_format_reward

from litpost.errors import RowError, UsageError
from litpost.graders import Combined, ExactMatch, Grade, GraderError, Panel

KEYWORDS = {"completions": ["a", "bb", "ccc"], "answer": ["a", "x", None]}


def scores_of(panel, keywords):
    return np.array([list(grades.values()) for grades in panel.grade(keywords)])


def rewards_of(panel):
    return [panel.total(grades) for grades in panel.grade(KEYWORDS)]


def length(completions, scale=1):
    return [scale * len(completion) for completion in completions]


async def later_length(completions, **_):
    await asyncio.sleep(0)
    return length(completions)


def test_the_reward_is_the_weighted_sum_of_the_scores_given():
    panel = Panel([ExactMatch(), later_length, partial(length, scale=2)], [10, 1, 0.5])
    scores = scores_of(panel, KEYWORDS)
    np.testing.assert_array_equal(scores, [[1, 1, 2], [0, 2, 4], [np.nan, 3, 6]])
    assert rewards_of(panel) == [12, 4, 6]


def test_a_grader_without_weight_does_not_turn_unscored_into_zero():
    panel = Panel([ExactMatch(), length], [1, 0])
    np.testing.assert_array_equal(rewards_of(panel), [1, 0, np.nan])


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
        return scores_of(Panel([waits_for_the_other] * 2), KEYWORDS)

    for _ in range(2):
        assert asyncio.run(notebook()).tolist() == [[1, 1], [2, 2], [3, 3]]
    assert len(loops) == 1


def test_a_reward_function_from_trl_works_unchanged():
    completions = [[{"role": "assistant", "content": text}] for text in ("<think>Hm</think>Yes", "Yes")]
    assert scores_of(Panel([think_format_reward]), {"completions": completions}).tolist() == [[1], [0]]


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
    assert scores_of(Panel([lambda: result]), KEYWORDS)[:, 0].tolist() == [1, 0, 1]


def fails(completions):
    raise KeyError("gone")


async def fails_later(completions):
    raise TimeoutError("too slow")


@pytest.mark.parametrize(
    ("grader", "message"),
    [
        (lambda: [1.0], "1 scores for 3 completions"),
        (lambda: 1.0, "list of scores, not float"),
        (lambda: {1, 2, 3}, "list of scores, not set"),
        (lambda: None, "list of scores, not NoneType"),
        (lambda: ["1", 0, 0], "returned '1'"),
        (lambda: [np.inf, 0, 0], "returned inf"),
    ],
)
def test_a_grader_that_breaks_the_contract_stops_the_run(grader, message):
    with pytest.raises(GraderError, match=message):
        scores_of(Panel([length, grader]), KEYWORDS)


@pytest.mark.parametrize(
    ("grader", "message"),
    [
        (fails, r"fails raised KeyError: 'gone' .*test_panel.py, line"),
        (fails_later, "fails_later raised TimeoutError: too slow"),
        (lambda completions: completions[0][0]["content"], "gives string completions"),
    ],
)
def test_a_failure_is_never_a_zero_or_a_partial_sum(grader, message):
    for total in rewards_of(Panel([length, grader])):
        assert np.isnan(total) and re.search(message, total.error)
    assert rewards_of(Panel([length, grader], [1, 0])) == [1, 2, 3]


def spins():
    while True:
        with contextlib.suppress(Exception):
            sum(range(1000))


HANGS = {
    "sleep": lambda: time.sleep(3600),
    "loop": spins,
    "regex": lambda: re.match(r"(a+)+$", "a" * 80 + "!"),
    "power": lambda: 9 ** (9**9 + len(KEYWORDS)),
}


@pytest.mark.parametrize("hang", HANGS)
def test_a_call_that_never_returns_is_stopped_and_costs_only_its_sample(hang):
    def stalls(completions, log_metric, log_extra):
        log_metric("calls", 1)
        log_extra("seen", completions)
        return [HANGS[hang]() if each == "bb" else 1 for each in completions]

    logged = []
    grades = Panel([stalls], timeout=0.3).grade(KEYWORDS | {"log_metric": lambda *each: logged.append(each)})
    first, second, third = (each["stalls"] for each in grades)
    assert (first, third) == (1, 1) and "no answer within the deadline of 0.3 s" in second.error
    assert len(logged) == 2 and third.extras == {"seen": "ccc"}


def test_an_async_call_and_one_off_the_main_thread_have_deadlines_too():
    async def waits(completions):
        await asyncio.sleep(3600 * ("bb" in completions))
        return length(completions)

    panel = Panel(
        [waits, lambda completions: [spins() if each == "a" else 1 for each in completions]], timeout=0.3
    )
    with ThreadPoolExecutor(1) as thread:
        np.testing.assert_array_equal(
            thread.submit(scores_of, panel, KEYWORDS).result(), [[1, np.nan], [np.nan, 1], [3, 1]]
        )


def test_a_grader_that_is_down_is_not_waited_for_on_every_sample():
    calls = []
    panel = Panel([lambda completions: time.sleep(len(calls.append(1) or calls) * 3600)], timeout=0.1)
    assert all(each["lambda"].error for each in panel.grade({"completions": ["a"] * 50})) and len(calls) == 4


def test_a_batch_that_fails_once_is_scored_whole_and_the_error_is_shown():
    errors = [OSError("hiccup")]

    def ranks(completions):
        if errors:
            raise errors.pop()
        return list(range(len(completions)))

    with pytest.warns(UserWarning, match="hiccup.*It worked when called again"):
        assert rewards_of(Panel([ranks])) == [0, 1, 2]


def test_one_slow_group_does_not_take_the_batch_with_it():
    panel = Panel(
        [lambda completions: [time.sleep(3600 * (each == "bad")) or 1 for each in completions]], timeout=0.1
    )
    assert np.isnan(scores_of(panel, {"completions": ["bad"] * 3 + ["ok"] * 13})).sum() == 3


def test_async_code_that_blocks_its_loop_does_not_break_later_calls():
    async def blocks(completions):
        threading.Event().wait(30)

    assert Panel([blocks], timeout=0.1).grade({"completions": ["a"]})[0]["blocks"].error
    assert rewards_of(Panel([later_length], timeout=5)) == [1, 2, 3]


def test_combined_graders_renormalise_and_keep_each_parts_reasoning():
    def short(completions):
        return [Grade(1 / len(each), "counted") for each in completions]

    mean, total = (Combined([ExactMatch(), short], [3, 1], reduction) for reduction in ("mean", "sum"))
    np.testing.assert_allclose(
        scores_of(Panel([mean, total]), KEYWORDS), [[1, 4], [1 / 8, 1 / 2], [1 / 3, 1 / 3]]
    )
    grade = pickle.loads(pickle.dumps(mean(**KEYWORDS)[1]))
    assert grade.parts["short"].reasoning == "counted" and "does not match 'x'" in grade.reasoning
    assert "fails raised KeyError" in Combined([short, fails])(**KEYWORDS)[0].error


def test_a_grader_cannot_edit_the_data():
    def appends(prompts):
        prompts[0].append({"role": "assistant", "content": "mine"})
        return [len(prompt) for prompt in prompts]

    prompt = [{"role": "user", "content": "Hi"}]
    assert scores_of(Panel([appends]), {"prompts": [prompt] * 2, "completions": ["", ""]}).tolist() == [
        [2],
        [1],
    ]
    assert len(prompt) == 1


def test_a_grader_cannot_edit_anothers_columns():
    def reverses(answer):
        answer.reverse()
        return [0, 0, 0]

    np.testing.assert_array_equal(scores_of(Panel([reverses, ExactMatch()]), KEYWORDS)[:, 1], [1, 0, np.nan])


def test_mistakes_are_found_before_training():
    with pytest.raises(RowError, match="takes 'solution', which is neither"):
        Panel([lambda completions, solution, **_: []]).check({"answer": 1})
    with pytest.raises(UsageError, match="Pass an instance"):
        Panel([ExactMatch])
