import json
from pathlib import Path

import lightning as L
import numpy as np
import pytest
from datasets import Dataset

from litpost import ChatData, UsageError
from litpost.data.module import Batches
from litpost.data.sources import Part, row_of
from tests.support import chat, fit, grpo, sft
from tests.tiny import tiny_model

ROWS = [{"prompt": f"Q{index}", "completion": f"Ä{index}\u2028007"} for index in range(7)]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


class Seen(L.Callback):
    def __init__(self):
        self.batches = []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.batches.append([module.tokenizer.decode(each.sequences[0].ids) for each in batch.examples])


def batches_of(rows, steps=3, **options):
    fit(sft(), ChatData(rows, **{"batch_size": 3} | options), steps, [seen := Seen()])
    return seen.batches


def saved(content):
    Path("rows.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
    return "rows.jsonl"


@pytest.mark.parametrize(
    "source",
    [
        lambda: saved("\n".join(LINES) + "\n"),
        lambda: Path(saved("\n".join(LINES))),
        lambda: saved("\ufeff" + "\r\n".join(LINES) + "\r\n"),
        lambda: saved("\n \n" + "\n\n".join(LINES) + "\n\t\n"),
        lambda: Dataset.from_list(ROWS),
        lambda: Dataset.from_list(ROWS).with_format("pandas"),
        lambda: (row for row in ROWS),
    ],
    ids=["file", "path", "windows", "blank-lines", "dataset", "formatted", "generator"],
)
def test_every_source_gives_the_same_batches(source):
    assert batches_of(source()) == batches_of(ROWS)


def test_columns_are_renamed():
    theirs = [{"text": row["prompt"], "prompt": row["completion"]} for row in ROWS]
    assert batches_of(theirs, columns={"prompt": "text", "completion": "prompt"}) == batches_of(ROWS)


def test_a_named_column_wins_over_another_layout():
    rows = [{"body": "mine", "messages": chat("a", "b")}]
    assert batches_of(rows, 1, columns={"text": "body"}) == [["mine<|im_end|>"]]


def parsed(rows):
    return [row_of(record) for _, record in Part("train", rows).records()]


def test_values_from_pandas_become_plain_ones():
    [row] = parsed([{"a": np.int64(3), "b": np.nan, "c": np.array(chat("x"))}])
    assert json.dumps(row) == json.dumps({"a": 3, "b": None, "c": chat("x")})


def test_arrow_adds_no_nulls_to_tool_calls():
    calls = [[{"function": {"name": "f", "arguments": given}}] for given in ({"city": "Rome"}, {"n": 2})]
    rows = [{"messages": [{"role": "assistant", "tool_calls": each}], "answer": None} for each in calls]
    assert parsed(Dataset.from_list(rows)) == rows


def test_a_token_that_the_model_lacks_is_found_before_training():
    with pytest.raises(UsageError, match="token 259, but the model has only 258"):
        fit(sft(actor=tiny_model(vocab_size=258, eos_token_id=257)), ROWS)


def test_layouts_mix_in_one_data_set():
    empty = {"text": None, "messages": None}
    [batch] = batches_of(
        Dataset.from_list([empty | {"text": "a"}, empty | {"messages": chat("b", "c")}]), 1, shuffle=False
    )
    assert batch == ["a<|im_end|>", "<|im_start|>user\nb<|im_end|>\n<|im_start|>assistant\nc<|im_end|>"]


def test_each_epoch_has_every_row_once_in_a_new_order():
    batches = batches_of(ROWS, steps=6)
    assert list(map(len, batches)) == [3, 3, 1] * 2
    first, second = ([row for batch in epoch for row in batch] for epoch in (batches[:3], batches[3:]))
    assert first != second and sorted(first) == sorted(second) and len(set(first)) == 7


def test_a_batch_is_a_function_of_the_seed_and_the_step(monkeypatch):
    def batch(step):
        return Batches(list(range(50)), 8, shuffle=True).batch(step).examples

    in_any_order = Batches(list(range(50)), 8, shuffle=True)
    assert [in_any_order.batch(step).examples for step in (30, 2, 9)] == [batch(30), batch(2), batch(9)]
    before = batch(2)
    monkeypatch.setenv("PL_GLOBAL_SEED", "1")
    assert batch(2) != before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            f"{LINES[0]}\n\n{{broken\n[1]\n",
            r"rows.jsonl, line 3: it is not valid JSON.*2 of 3 rows.*bad_rows: skip",
        ),
        (f"{LINES[0]}\n{{}}\n", "line 2: it needs 'messages'"),
        (json.dumps([*ROWS[:1], 7]), "row 2: a row must be an object"),
        (LINES[0].replace("\u2028", "").encode("cp1252"), "line 1: it is not UTF-8"),
        (LINES[0].encode("utf-16"), "line 1: it is not UTF-8"),
        ("[" * 100_000, "line 1: it cannot be read as JSON"),
        (json.dumps(ROWS[0], indent=1), "is indented JSON"),
        (json.dumps(ROWS, indent=1)[:-3], "starts as a JSON array, but is not one"),
        ("\n", "no rows in rows.jsonl"),
    ],
    ids=["broken", "no-columns", "array", "cp1252", "utf-16", "nested", "indented", "cut-array", "empty"],
)
def test_a_bad_file_stops_the_run_before_training(content, message):
    with pytest.raises(UsageError, match=message):
        batches_of(saved(content))


def test_bad_rows_are_skipped_on_request_and_counted():
    with pytest.warns(UserWarning, match="line 1: .* 2 of 9 rows were skipped"):
        assert batches_of(saved("\n".join(["oops", *LINES, "{}"])), bad_rows="skip") == batches_of(ROWS)


UNEVEN = [
    {"prompt": "a", "completion": "b"},
    {"prompt": "a", "completion": "b" * 30},
    {"prompt": "a" * 30, "completion": "b"},
]


def test_long_rows_stop_the_run_unless_asked_otherwise():
    with pytest.raises(
        UsageError, match=r"row 2: it has 51 tokens, over the limit of 25. 2 of 3 rows.*long_rows"
    ):
        batches_of(UNEVEN, max_length=25)
    with pytest.warns(UserWarning, match="2 of 3 rows were skipped as too long"):
        assert batches_of(UNEVEN, max_length=25, long_rows="skip") == batches_of(UNEVEN[:1])


def test_rows_that_truncation_leaves_without_targets_are_counted():
    with pytest.warns(UserWarning) as warnings:
        [batch] = batches_of(UNEVEN, 1, max_length=25, long_rows="truncate", shuffle=False)
    assert [text.rpartition("\n")[2] for text in batch] == ["b<|im_end|>", "bbbbb"]
    assert any(
        "row 3: its first 25 tokens hold nothing to train on. 1 of 3" in str(each.message)
        for each in warnings
    )
    with pytest.raises(UsageError, match=r"nothing to train on. 3 of 3 rows .* none is left"):
        batches_of(UNEVEN, max_length=5, long_rows="truncate")


def test_a_prompt_is_never_truncated():
    with pytest.raises(UsageError, match="prompt cannot be truncated"):
        fit(grpo(), ChatData(UNEVEN, max_length=25, long_rows="truncate"))


def test_validation_rows_are_checked_before_training():
    module = sft()
    with pytest.raises(UsageError, match="validation data, row 1"):
        fit(module, ChatData(ROWS, [{"oops": 1}]))
    assert module.global_step == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": "missing.jsonl"}, "missing.jsonl does not exist"),
        ({"train": "."}, "is a folder"),
        ({"train": {"train": ROWS}}, "one split of a data set"),
        ({"train": ROWS, "batch_size": 0}, "batch_size must be"),
        ({"train": ROWS, "long_rows": "drop"}, "error, skip, truncate"),
        ({"train": ROWS, "columns": {"prompt": "q"}}, "no column 'q'"),
        ({"train": ROWS, "chat_template_kwargs": {"enable_thinkng": False}}, "no use of 'enable_thinkng'"),
        ({"train": ROWS, "batch_size": 2.0}, "batch_size must be"),
        ({"validation": ROWS}, "no train data"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        fit(sft(), ChatData(**options))
