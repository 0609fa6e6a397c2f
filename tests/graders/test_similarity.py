import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchmetrics.functional.text import bleu_score

from litpost import UsageError
from litpost.graders import Similarity
from litpost.graders.similarity import bleu
from tests.support import fit, grpo, prompts

# Token 0 is a marker. The others point right, up, left and down.
TABLE = torch.nn.Embedding.from_pretrained(torch.tensor([[9.0, 9], [1, 0], [0, 1], [-1, 0], [0, -1]]))
IDS = st.lists(st.integers(1, 4), max_size=8)


def graded(said, reference, saved, history=(), mode="standard", **options):
    (grader := Similarity(**options)).read_with(TABLE, frozenset({0}))
    columns = {
        "completion_ids": said,
        "reference_ids": reference,
        "saved_ids": saved,
        "history_ids": history,
        "mode": mode,
    }
    return grader([""], **{name: [each] for name, each in columns.items()})[0]


@given(IDS, IDS)
def test_bleu_is_that_of_torchmetrics(said, reference):
    said, reference = [1, 2, *said], [*reference, 1, 2]  # It gives 0 unless some pair matches.
    texts = [" ".join(map(str, each)) for each in (said, reference)]
    assert bleu(said, reference) == pytest.approx(
        float(bleu_score(texts[:1], [texts[1:]], 2, smooth=True)), abs=1e-6
    )


def test_bleu_is_1_for_the_reference_and_0_for_nothing_of_it():
    assert (bleu([7], [7]), bleu([7, 8], [7, 8]), bleu([7], [8]), bleu([], [8])) == (1, 1, 0, 0)


HISTORY = (1 + 0.2 / math.hypot(0.2, 0.8)) / 2  # Right against a fifth of right and four fifths of up.


@pytest.mark.parametrize(
    ("mode", "history", "cosine"),
    [
        ("standard", [], 0.5 * 0 + 0.5 * 0.5),
        ("long_range", [], 0.5 * 0 + 0.5 * 0.5),
        ("standard", [[1], [0, 2]], 0.5 * 0 + 0.3 * 0.5 + 0.2 * HISTORY),
        ("long_range", [[1], [2]], 0.5 * 0 + 0.3 * 0.5 + 0.2 * (1 - HISTORY)),
        ("negative", [[1]], 0.5 * 1 + 0.5 * 0.5),
    ],
)
def test_each_mode_follows_its_formula_and_markers_do_not_count(mode, history, cosine):
    grade = graded([1, 0], [2, 0], [0, 3, 3, 0], history, mode)
    assert (grade.parts["bleu"], grade.parts["cosine"], grade) == pytest.approx((0, cosine, cosine / 2))


@given(
    IDS,
    IDS,
    IDS,
    st.lists(IDS, max_size=3),
    st.sampled_from(["standard", "negative", "long_range"]),
    st.booleans(),
)
def test_a_reward_is_from_0_to_1(said, reference, saved, history, mode, with_saved):
    assert -1e-6 <= graded(said, reference, saved, history, mode, bleu_with_saved=with_saved) <= 1 + 1e-6


def test_options_change_it_as_they_say():
    assert graded([1], [1], [1], [[1]]) == pytest.approx(1)
    assert graded([1], [1], [2], bleu_with_saved=True).parts["bleu"] == 0.5
    assert graded([1], [1], [2], mode="negative", bleu_with_saved=True).parts["bleu"] == 1
    only_length = {"weights": (0, 0), "any_sum": True, "length_weight": 0.5, "target_length": 4, "scale": 2}
    assert [graded([1] * count, [1], [1], **only_length) for count in (1, 8)] == [0.25, 1]
    assert graded([1] * 8, [1], [1], penalise_long=True, **only_length) == 0.5


def test_mistakes_are_named():
    with pytest.raises(UsageError, match="history_weights must sum to 1"):
        Similarity(history_weights=(0.5, 0.3, 0.5))
    with pytest.raises(UsageError, match="only as one of MRL's own graders"):
        fit(grpo(graders=[Similarity()]), prompts())
