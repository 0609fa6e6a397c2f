import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from litpost import UsageError
from litpost.errors import RowError
from litpost.graders import JSONSchema, Length, MathEquivalence, Regex


def test_a_pattern_is_searched_for_or_must_match_whole():
    replies = [
        "so <a>1</a>",
        " <a>1</a>\n",
        [{"role": "assistant", "content": "no"}, {"role": "tool", "content": "<a>1</a>"}],
    ]
    assert Regex(r"<a>\d</a>")(replies) == [1, 1, 0]
    assert Regex(r"<a>\d</a>", whole=True)(replies) == [0, 1, 0]


def test_json_must_fit_the_schema():
    schema = {"type": "object", "properties": {"age": {"type": "number"}}, "required": ["age"]}
    replies = [
        '<think>Hm</think>{"age": 3}',
        '{"age": "3"}',
        '{"age": NaN}',
        '{"age": 3',
        "[" * 100_000,
        '```json\n{"age": 3}\n```',
    ]
    grades = JSONSchema(schema)(replies)
    assert grades == [1, 0, 0, 0, 0, 0] and "$.age" in grades[1].reasoning
    assert JSONSchema(schema, allow_fence=True)(replies[-1:]) == JSONSchema()(["null"]) == [1]


def test_length_falls_over_its_margin():
    assert Length(2, 3, "words", margin=2)(["", "a", "a b", "a b c", "a b c d", "a " * 9]) == [
        0,
        0.5,
        1,
        1,
        0.5,
        0,
    ]
    assert Length(most=2)(["", ""], completion_ids=[[1, 2], [1, 2, 3]]) == [1, 0]


@pytest.mark.parametrize(
    "build", [lambda: Regex("("), lambda: JSONSchema({"type": 3}), Length, lambda: Length(3, 2)]
)
def test_a_mistake_is_refused(build):
    with pytest.raises(UsageError):
        build()


CASES = [
    ("So it is $\\boxed{0.5}$.", "\\frac{1}{2}", 1),
    ("The answer is $x + x$", "2x", 1),
    ("\\boxed{2\\sqrt{2}}", "We find $\\boxed{\\sqrt{8}}$.", 1),
    ("The answer is 1,250", "She has $5 * 250.\n#### 1250", 1),
    ("It is 18.", 18.0, 1),
    ("\\boxed{2}", "2\\sqrt{2}", 0),
    ("<think>\\boxed{3}</think>No idea", "3", 0),
]


def test_maths_is_compared_by_value_on_any_thread():
    replies, answers, expected = map(list, zip(*CASES, strict=True))
    grader = MathEquivalence()
    with ThreadPoolExecutor(1) as thread:
        assert (
            grader(replies, answer=answers)
            == thread.submit(grader, replies, answer=answers).result()
            == expected
        )
    with pytest.raises(RowError, match="finds no expression"):
        grader.check({"answer": ""})


def test_a_degenerate_answer_fails_alone():
    first, second = MathEquivalence(timeout=2)(["\\boxed{9^{9^{9^{9}}}}", "\\boxed{2}"], answer=["2", "2"])
    assert math.isnan(first) and "deadline" in first.error and second == 1
