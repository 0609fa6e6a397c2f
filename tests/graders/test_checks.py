from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from litpost import UsageError
from litpost.graders import ExactMatch, MathEquivalence, NumericAnswer
from tests.support import fit, grpo


def score(grader, reply, answer):
    [from_text] = grader(completions=[reply], answer=[answer])
    assert grader(completions=[[{"role": "assistant", "content": reply}]], answer=[answer]) == [from_text]
    return from_text


@pytest.mark.parametrize(
    ("reply", "answer", "expected"),
    [
        ("3 + 4 makes 7.", "So 3+4=<<3+4=7>>7\n#### 7", 1),
        ("It is 7, not 8", 7, 0),
        ("#### 7\nThat took 2 steps", 7, 1),
        ("#### Step 1\nSo it is 7", 7, 1),
        ("#### 1. Add them\nSo it is 7", 7, 1),
        ("\\boxed{7} after 2 tries", 7, 1),
        ("<answer>7</answer> in 2 steps", 7, 1),
        ("She has $1,250.00 left", "#### 1,250", 1),
        ("\\boxed{1{,}250}", 1250, 1),
        ("The sides are 3,4,5", 5, 1),
        ("It fell to -10", "#### -10", 1),
        ("A loss of -$10", -10, 1),
        ("It fell to \u221210", 10, 0),
        ("Read pages 3-4", 4, 1),
        ("\\boxed{1,\\!000}", 1000, 1),
        ("\\boxed{\\frac12}", 0.5, 1),
        ("\\boxed{3+4=7}", 7, 1),
        ("\\boxed{\\$18 \\text{ a day}}", 18, 1),
        ("<answer>It is \\boxed{7}</answer> in 2 steps", 7, 1),
        ("#### **18**\nChecked 2 ways", 18, 1),
        ("\\boxed{2^{10}}", 2, 0),
        ("\\boxed{2^{10}}", 10, 0),
        ("\\boxed{1\\frac{1}{2}}", 1, 0),
        ("<answer>1 2 3</answer>", 1, 0),
        ("I tried 3. \\boxed{}", 3, 0),
        ("About .5", 0.5, 1),
        ("It is 1/2", 0.5, 1),
        ("\\boxed{-\\frac{1}{4}}", "-0.25", 1),
        ("0.00001", 1e-5, 1),
        ("9007199254740993", 9007199254740992, 0),
        ("5/0", 5, 0),
        ("9" * 5000, 9, 0),
        ("No idea", 0, 0),
        ("0", 0, 1),
        ("7", None, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_numeric_answer(reply, answer, expected):
    assert score(NumericAnswer(), reply, answer) == expected


@given(
    st.integers(-(10**12), 10**12),
    st.integers(0, 3),
    st.sampled_from(["{:f}", "{:,f}", "Of 3, it is {:,f}."]),
)
def test_a_number_is_read_back_however_it_is_written(digits, places, form):
    number = Decimal(digits).scaleb(-places)
    assert score(NumericAnswer(), form.format(number), f"{number:f}") == 1
    assert score(NumericAnswer(), form.format(number + 1), f"{number:f}") == 0


@pytest.mark.parametrize(
    "answer", ["2\\sqrt{3}", "\\frac{\\pi}{2}", "x^2", "(3, 5)", "From 3 we get 4", True]
)
def test_an_answer_that_is_not_one_plain_number_is_refused(answer):
    with pytest.raises(UsageError, match="no single plain number"):
        NumericAnswer().check({"answer": answer})


def test_tolerance_is_a_fraction_of_the_answer():
    assert [score(NumericAnswer(tolerance=0.01), reply, 200) for reply in ("202", "202.1")] == [1, 0]


def test_a_correct_answer_scores_the_same_in_a_worker_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(score, NumericAnswer(), "It is 42.", "42").result() == 1


@pytest.mark.parametrize(
    ("options", "reply", "answer", "expected"),
    [
        ({}, " Rome\n", "Rome", 1),
        ({}, "rome", "Rome", 0),
        ({}, "Rome.", "Rome", 0),
        ({}, "007", 7, 0),
        ({}, "42", 42, 1),
        ({}, "42", 42.0, 1),
        ({}, "Roma", ["Rome", "Roma"], 1),
        ({"ignore_case": True}, "ROME", "Rome", 1),
        ({"allow_full_stop": True}, "Rome.", "Rome", 1),
        ({"allow_full_stop": True}, "- Rome", "Rome", 0),
    ],
)
def test_exact_match(options, reply, answer, expected):
    assert score(ExactMatch(**options), reply, answer) == expected


@pytest.mark.parametrize(
    ("grader", "message"),
    [
        (ExactMatch("truth"), "row 1: ExactMatch needs the column 'truth'"),
        (NumericAnswer(), "row 2: NumericAnswer finds no single plain number"),
    ],
)
def test_rows_that_cannot_be_graded_stop_the_run_before_training(grader, message):
    with pytest.raises(UsageError, match=message):
        fit(grpo(graders=[grader]), [{"prompt": "a", "answer": "1"}, {"prompt": "b", "answer": "one"}])


@pytest.mark.parametrize("kind", [ExactMatch, NumericAnswer, MathEquivalence])
def test_thinking_is_no_answer(kind):
    replies = ["<think>maybe \\boxed{5}</think>\n7", "<think>it is 7"]
    assert kind()(replies, answer=[7, 7]) == [1, 0]


@pytest.mark.parametrize(("reply", "answer"), [("0.00001", 1e-5), ("10000000000000000", 1e16)])
def test_a_float_that_prints_with_an_exponent_is_its_value(reply, answer):
    assert MathEquivalence()([f"\\boxed{{{reply}}}", "$e - 5$"], answer=[answer] * 2) == [1, 0]
