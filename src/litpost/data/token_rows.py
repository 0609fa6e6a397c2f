"""Rows that another tool has tokenised."""

from itertools import pairwise

import numpy as np

from litpost.data.rows import Row, has
from litpost.data.sequences import TokenSequence, as_ids
from litpost.errors import RowError

_IGNORED = -100


def token_sequences(row: Row, vocabulary_size: int | None) -> list[TokenSequence]:
    """Without padding, and one for each document of a packed row."""
    ids = _numbers(row, "input_ids")
    if not (ids.min() >= 0 and ids.max() < (vocabulary_size or 2**31)):
        raise RowError(f"its 'input_ids' are not all among the model's {vocabulary_size} tokens")
    real, trained = np.ones((2, len(ids)), bool)
    for name in ("attention_mask", "labels", "completion_mask", "assistant_masks", "loss_mask"):
        if not has(row, name):
            continue
        if len(values := _numbers(row, name)) != len(ids):
            raise RowError(f"its {name!r} and 'input_ids' differ in length")
        if name == "labels" and ((values != ids) & (values != _IGNORED)).any():
            raise RowError(
                f"each of its 'labels' must be the id in its place, or {_IGNORED}. They are not shifted"
            )
        is_on = values != (_IGNORED if name == "labels" else 0)
        (real if name == "attention_mask" else trained)[~is_on] = False
    ids, trained = as_ids(ids[real]), trained[real]
    ends = _numbers(row, "seq_lengths").cumsum().tolist() if has(row, "seq_lengths") else [len(ids)]
    if ends[-1] != len(ids) or ends != sorted(ends):
        raise RowError("its 'seq_lengths' do not add up to its 'input_ids'")
    trained[[start for start in (0, *ends) if start < len(ids)]] = False
    return [
        TokenSequence(ids[start:end], trained[start:end])
        for start, end in pairwise([0, *ends])
        if trained[start:end].any()
    ]


def _numbers(row: Row, name: str) -> np.ndarray:
    if (
        not isinstance(row[name], list | tuple)
        or not row[name]
        or not all(isinstance(each, int) and abs(each) < 2**31 for each in row[name])
    ):
        raise RowError(f"{name!r} must be a list of whole numbers")
    return np.array(row[name], np.int64)
