"""Other tools' rows train as our own do."""

import json

import pandas as pd
import pytest

from litpost import UsageError
from tests.data.test_chat import stock
from tests.data.test_sources import prepared, saved, tokens
from tests.support import chat, dpo, grpo, kto, reward_modeling, sft
from tests.tiny import tiny_model, tiny_tokenizer

WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
ADD = {"name": "add", "parameters": {"type": "object", "properties": {"n": {"type": "integer"}}}}
SYSTEM = {"role": "system", "content": "Be kind"}


def templated(kind=sft, name="qwen2_5"):
    return kind(actor=tiny_model(vocab_size=300), tokenizer=stock(name).tokenizer)


def with_a_call(tool, arguments):
    call = {"type": "function", "id": "call00000", "function": {"name": tool["name"], "arguments": arguments}}
    turns = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call00000", "content": "7"},
    ]
    return {
        "messages": [*chat("Q"), *turns, *chat("", "A")[1:]],
        "tools": [{"type": "function", "function": tool}],
    }


def said(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


def parts(*texts):
    return [{"type": "text", "text": each} for each in texts]


CALL, RESULT = {"name": "weather", "arguments": {"city": "Rome"}}, {"role": "tool", "content": "7"}
QUOTED = CALL | {"arguments": json.dumps(CALL["arguments"])}
CALLING = with_a_call(WEATHER, CALL["arguments"])
PAIR = {"prompt": chat("Q"), "chosen": chat("", "Yes")[1:], "rejected": chat("", "No")[1:]}
LAYOUTS = {
    "sharegpt": (
        sft,
        {"conversations": said(("human", "Q"), ("gpt", "A")), "system": "Be kind", "tools": "[]"},
        {"messages": [SYSTEM, *chat("Q", "A")]},
    ),
    "sharegpt calls": (
        sft,
        {
            "conversations": said(
                ("human", "Q"), ("function_call", json.dumps(CALL)), ("observation", "7"), ("gpt", "A")
            ),
            "tools": json.dumps([WEATHER]),
        },
        CALLING,
    ),
    "sharegpt pair": (
        dpo,
        {
            "conversations": said(("human", "Q")),
            "chosen": {"from": "gpt", "value": "Yes"},
            "rejected": {"from": "gpt", "value": "No"},
        },
        PAIR,
    ),
    "openai calls": (
        sft,
        CALLING
        | {
            "messages": [
                *chat("Q"),
                {
                    "role": "assistant",
                    "content": None,
                    "tool_calls": [{"type": "function", "function": QUOTED}],
                },
                RESULT,
                *chat("", "A")[1:],
            ]
        },
        CALLING,
    ),
    "openai functions": (
        sft,
        {
            "messages": [
                *chat("Q"),
                {"role": "assistant", "function_call": QUOTED},
                RESULT | {"role": "function"},
                *chat("", "A")[1:],
            ],
            "functions": [WEATHER],
        },
        CALLING,
    ),
    "openai parts": (sft, {"messages": chat(parts("Q", "?"), parts("A"))}, {"messages": chat("Q?", "A")}),
    "openai weights": (
        sft,
        {
            "messages": [
                each | {"weight": weight}
                for each, weight in zip(chat("Q", "Bad", "R", "Good"), (1, 0, 1, 1), strict=True)
            ]
        },
        {"prompt": chat("Q", "Bad", "R"), "completion": "Good"},
    ),
    "openai pair": (
        dpo,
        {
            "input": {"messages": chat("Q")},
            "preferred_output": PAIR["chosen"],
            "non_preferred_output": PAIR["rejected"],
        },
        PAIR,
    ),
    "alpaca": (
        sft,
        {"instruction": "Q", "input": "", "output": "A", "text": "### Q A"},
        {"messages": chat("Q", "A")},
    ),
    "alpaca with more": (
        sft,
        {"instruction": "Q", "input": "I", "output": "A", "system": "Be kind", "history": [["H", "B"]]},
        {"prompt": [SYSTEM, *chat("H", "B", "Q\n\nI")], "completion": "A"},
    ),
    "anthropic": (
        dpo,
        {
            name: f"\n\nHuman: H\n\nAssistant: B\n\nHuman: Q\n\nAssistant: {end}"
            for name, end in (("chosen", "Yes"), ("rejected", "No"))
        },
        PAIR | {"prompt": chat("H", "B", "Q")},
    ),
    "llama calls": (sft, json.loads(json.dumps(CALLING).replace('"arguments"', '"parameters"')), CALLING),
    "developer": (
        sft,
        {"messages": [SYSTEM | {"role": "developer"}, *chat("Q", "A")]},
        {"messages": [SYSTEM, *chat("Q", "A")]},
    ),
    "anthropic prompt": (
        dpo,
        {"prompt": "\n\nHuman: Q\n\nAssistant:", "chosen": " Yes", "rejected": " No"},
        PAIR,
    ),
    "system beside whole pairs": (
        dpo,
        {
            "system": "Be kind",
            "prompt": "Q",
            "chosen": chat("Q", "Yes"),
            "rejected": chat("Q", "No"),
            "tools": "",
        },
        PAIR | {"prompt": [SYSTEM, *chat("Q")]},
    ),
    "messages as text": (sft, {"messages": json.dumps(chat("Q", "A"))}, {"messages": chat("Q", "A")}),
}


@pytest.mark.parametrize("template", ["qwen2_5", "mistral_7b_v0_3"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_the_tokens_of_ours(name, template):
    kind, theirs, ours = LAYOUTS[name]
    before = json.dumps(theirs)
    assert tokens([theirs], templated(kind, template)) == tokens([ours], templated(kind, template))
    assert json.dumps(theirs) == before


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet"])
def test_tools_and_arguments_render_as_from_the_raw_json(suffix):
    rows, module = [CALLING, with_a_call(ADD, {"n": 2})], templated()
    if suffix == "parquet":
        pd.DataFrame(rows).to_parquet("a.parquet")
    else:  # Arrow could not hold an argument of two types.
        rows.append(with_a_call(ADD, {"n": [None, 1.5, "two"], "city": None}))
        saved(f"a.{suffix}", json.dumps(rows) if suffix == "json" else "\n".join(map(json.dumps, rows)))
    for row, [(ids, _)] in zip(rows, tokens(f"a.{suffix}", module), strict=True):
        assert module.tokenizer.decode(ids) + "\n" == module.tokenizer.apply_chat_template(
            row["messages"], row["tools"], tokenize=False
        )


def test_labels_scores_and_steps_are_read_from_text():
    saved("a.csv", "prompt,completion,label,score\nQ,A,TRUE,0.5\nQ,B,0,-1\n")
    assert [label for row in prepared("a.csv", kto())[0] for _, label in row.replies] == [True, False]
    assert [row.target for row in prepared("a.csv", reward_modeling())[0]] == [0.5, -1]
    [row], _ = prepared(
        [{"prompt": "Q", "completions": ["One", "Two"], "labels": [True, False]}], module := kto()
    )
    [(reply, label)] = row.replies
    assert label is False and module.tokenizer.decode(reply.sequences[0].ids).endswith("One\nTwo<|im_end|>")


def test_messages_in_a_table_or_a_data_frame_are_messages():
    pd.DataFrame([{name: json.dumps(each) for name, each in PAIR.items()}]).to_csv("a.csv")
    assert tokens("a.csv", dpo()) == tokens([PAIR], dpo())
    pd.DataFrame([PAIR]).to_csv("b.csv")
    assert tokens("b.csv", dpo()) == tokens([PAIR], dpo())
    pd.DataFrame([CALLING]).to_parquet("a.parquet")
    assert tokens(pd.read_parquet("a.parquet").to_dict("records"), templated()) == tokens(
        [CALLING], templated()
    )


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        ("phi3", [*chat("Q"), RESULT, *chat("", "A")[1:]], "message 2, whose role is tool"),
        ("smollm3", [*chat("Q"), SYSTEM, *chat("", "A")[1:]], "message 2, whose role is system"),
        (
            "llama3_1",
            [*chat("Q"), CALLING["messages"][1] | {"content": "Let me see"}],
            "the text beside its tool calls",
        ),
    ],
)
def test_text_that_a_template_would_drop_is_refused(template, messages, message):
    with pytest.raises(UsageError, match=f"would leave out {message}"):
        tokens([{"messages": messages}], templated(sft, template))


def test_a_key_within_a_column_can_be_named():
    row = {"q": "Q", "best": "Yes", "other": {"text": "No"}}
    assert tokens(
        [row], dpo(), columns={"prompt": "q", "chosen": "best", "rejected": "other.text"}
    ) == tokens([PAIR], dpo())


def test_a_row_may_have_its_own_template_settings():
    rows, module = (
        [{"prompt": "Q", "chat_template_kwargs": {"enable_thinking": each}} for each in (False, None)],
        templated(grpo, "qwen3"),
    )
    assert ["</think>" in module.tokenizer.decode(each.ids) for each in prepared(rows, module)[0]] == [
        True,
        False,
    ]


def test_with_no_template_instructions_and_transcripts_stay_text():
    base = {"tokenizer": tiny_tokenizer(None)}
    assert tokens([{"instruction": "Q", "output": "A"}], sft(**base)) == tokens(
        [{"prompt": "Q\n\n", "completion": "A"}], sft(**base)
    )
    [[(ids, _), _]] = tokens([LAYOUTS["anthropic"][1]], dpo(**base))
    assert base["tokenizer"].decode(ids[:-1]) == LAYOUTS["anthropic"][1]["chosen"]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({}, [([5, 6, 7, 8], [0, 1, 1, 1])]),
        ({"labels": [-100, -100, 7, -100], "attention_mask": [1, 1, 1, 0]}, [([5, 6, 7], [0, 0, 1])]),
        ({"completion_mask": [0, 0, 1, 1], "assistant_masks": [0, 1, 0, 1]}, [([5, 6, 7, 8], [0, 0, 0, 1])]),
        ({"seq_lengths": [2, 2]}, [([5, 6], [0, 1]), ([7, 8], [0, 1])]),
    ],
)
def test_tokenised_rows_keep_their_masks(row, expected):
    assert tokens([{"input_ids": [5, 6, 7, 8]} | row]) == [expected]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [5, 999]}, "not all among the model's 260 tokens"),
        ({"input_ids": [5, 6], "labels": [6, -100]}, "not shifted"),
        ({"input_ids": [5, 6], "labels": [-100, -100]}, "none of its tokens"),
        ({"input_ids": [5, 6], "labels": [5]}, "differ in length"),
        ({"input_ids": [[5]]}, "list of whole numbers"),
        ({"messages": chat([{"type": "image_url"}], "A")}, "a part of type 'image_url'"),
        ({"conversations": said(("human", "Q"), ("function_call", "{oops"))}, "is not JSON"),
        ({"conversations": said(("narrator", "Q"))}, "has the role 'narrator'"),
        ({"messages": [{"role": "assistant", "tool_calls": ["f"]}]}, "must have a 'name'"),
        ({"instruction": "Q", "output": "A", "history": ["H"]}, "list of pairs"),
    ],
)
def test_what_cannot_be_used_is_named(row, message):
    with pytest.raises(UsageError, match=message):
        tokens([row])
