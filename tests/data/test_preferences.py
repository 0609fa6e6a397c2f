import pytest
from tokenizers import AddedToken

from litpost.data import ChatFormat, Feedback, Pair, Rating
from litpost.data.layouts import renamed
from litpost.errors import RowError
from tests.support import chat
from tests.tiny import CHATML, tiny_tokenizer

CHAT, RAW = ChatFormat(tiny_tokenizer()), ChatFormat(tiny_tokenizer(None))
ASKED = chat("Hi", "Hello", "Well?")
SYSTEM = {"role": "system", "content": "Be brief."}
YES, NO = ([{"role": "assistant", "content": text}] for text in ("Yes", "No"))


def split(reply, tokenizer=CHAT.tokenizer):
    [sequence] = reply.sequences
    return tuple(tokenizer.decode(sequence.ids[mask]) for mask in (~sequence.trained, sequence.trained))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": ASKED, "chosen": YES, "rejected": NO},
        {"prompt": ASKED, "chosen": "Yes", "rejected": "No"},
        {"chosen": ASKED + YES, "rejected": ASKED + NO},
        {"prompt": ASKED, "chosen": ASKED + YES, "rejected": ASKED + NO},
        {"prompt": "Hi", "chosen": ASKED + YES, "rejected": ASKED + NO},
        {"prompt": chat("Hi", "Hello", "Well? "), "chosen": ASKED + YES, "rejected": ASKED + NO},
        {"prompt": None, "chosen": ASKED + YES, "rejected": ASKED + NO},
    ],
)
def test_every_way_of_giving_a_pair_is_read_alike(row):
    pair, prompt = Pair.from_row(row, CHAT), CHAT.tokenizer.decode(CHAT.prompt(ASKED))
    assert [split(pair.chosen), split(pair.rejected)] == [(prompt, "Yes<|im_end|>"), (prompt, "No<|im_end|>")]
    scored = [CHAT.tokenizer.decode(each.inputs) for each in Rating.from_row(row, CHAT, None).sequences]
    assert scored == [prompt + "Yes<|im_end|>\n", prompt + "No<|im_end|>\n"]


def test_identical_conversations_differ_in_their_last_reply():
    assert (
        split(Pair.from_row({"chosen": ASKED + YES, "rejected": ASKED + YES}, CHAT).chosen)[1]
        == "Yes<|im_end|>"
    )


@pytest.mark.parametrize(
    "row", [{"chosen": "A cat!", "rejected": "A cats"}, {"prompt": "A cat", "chosen": "!", "rejected": "s"}]
)
def test_both_replies_start_from_one_context_where_a_token_spans_the_prompts_end(row):
    tokenizer = tiny_tokenizer(None)
    tokenizer.add_tokens([AddedToken("cats")])
    pair = Pair.from_row(row, ChatFormat(tokenizer))
    assert [split(each, tokenizer) for each in (pair.chosen, pair.rejected)] == [
        ("A ", "cat!<|im_end|>"),
        ("A ", "cats<|im_end|>"),
    ]


def test_truncation_drops_a_pair_that_loses_a_reply():
    pair = Pair.from_row({"prompt": "abc", "chosen": "defg", "rejected": "h"}, RAW)
    assert pair.truncated(3) is None and split(pair.truncated(5).chosen) == ("abc", "de")


def test_a_completion_that_repeats_its_prompt_has_it_once():
    [(reply, _)] = Feedback.from_row(
        {"prompt": "Hi", "completion": [SYSTEM, *chat("Hi", "No")], "label": 0}, CHAT
    ).replies
    assert split(reply) == (CHAT.tokenizer.decode(CHAT.prompt([SYSTEM, *chat("Hi")])), "No<|im_end|>")


def test_a_layout_named_in_columns_wins_over_a_pair():
    row = {"prompt": "Hi", "chosen": "a", "rejected": "b", "reply": "c", "stars": 4}
    columns = {"completion": "reply", "score": "stars"}
    assert Rating.from_row(renamed(row, columns), CHAT, None).target == 4
    assert (
        len(Rating.from_row(renamed(row | {"reply": None, "stars": None}, columns), CHAT, None).sequences)
        == 2
    )


def test_reasoning_that_the_template_would_drop_is_refused():
    forgetful = ChatFormat(
        tiny_tokenizer(CHATML.replace("message.content", "message.content.split('</think>')[-1]"))
    )
    row = {"prompt": "Hi", "chosen": "<think>Good</think>A", "rejected": "<think>Bad</think>A"}
    assert not Pair.from_row(row, CHAT).is_tie
    with pytest.raises(RowError, match="leaves out the reply's reasoning"):
        Pair.from_row(row, forgetful)


def test_a_label_on_a_conversation_is_about_its_last_reply():
    [(reply, label)] = Feedback.from_row({"messages": ASKED + NO, "label": 0}, CHAT).replies
    assert (split(reply)[1], label) == ("No<|im_end|>", False)


@pytest.mark.parametrize(
    ("kind", "row", "message"),
    [
        (Pair, {"prompt": "Hi", "chosen": "a"}, "needs 'chosen' and 'rejected'"),
        (Pair, {"prompt": "", "chosen": "Yes", "rejected": "No"}, "has no prompt"),
        (
            Rating,
            {"question": "Hi", "chosen": "Yes", "rejected": "No"},
            "needs a 'prompt'.*'question'.*`columns`",
        ),
        (Rating, {"chosen": YES, "rejected": NO}, "needs a 'prompt'"),
        (
            Pair,
            {"prompt": [SYSTEM, *ASKED], "chosen": ASKED + YES, "rejected": ASKED + NO},
            "not all of its 'prompt'",
        ),
        (
            Pair,
            {"prompt": "Why? " * 6, "chosen": "Why? " * 7, "rejected": "Why? " * 8},
            "both start with its 'prompt'",
        ),
        (
            Pair,
            {"prompt": "<|im_start|>user\nHi", "chosen": "a", "rejected": "b"},
            "through the chat template already",
        ),
        (Feedback, {"prompt": "Hi", "messages": YES, "label": 1}, "lack its 'prompt'"),
        (Pair, {"chosen": YES, "rejected": NO}, "needs a 'prompt'"),
        (Pair, {"prompt": "Hi", "chosen": YES, "rejected": "No"}, "both be strings"),
        (
            Pair,
            {"prompt": "Other", "chosen": ASKED + YES, "rejected": ASKED + NO},
            "not all of its 'prompt'",
        ),
        (
            Pair,
            {"chosen": chat("Hi", "Oh", "A?", "a"), "rejected": chat("Hi", "Oh", "B?", "b")},
            "the same up to an assistant turn",
        ),
        (Pair, {"chosen": ASKED + YES, "rejected": ASKED}, "the same up to an assistant turn"),
        (Feedback, {"prompt": "Hi", "completion": "a", "label": "false"}, "must be true or false"),
        (Feedback, {"prompt": "Hi", "completion": "a", "label": -1}, "must be true or false"),
        (Feedback, {"prompt": "Hi", "completion": "a"}, "'label'"),
        (Rating, {"prompt": "Hi", "completion": "a"}, "'score'"),
        (Rating, {"text": "a", "score": "3"}, "'score' must be a finite number"),
        (
            Rating,
            {"prompt": "Hi", "chosen": "a", "rejected": "b", "margin": float("inf")},
            "'margin' must be",
        ),
    ],
)
def test_a_row_that_cannot_be_judged_says_why(kind, row, message):
    with pytest.raises(RowError, match=message):
        kind.from_row(row, CHAT, *[None] * (kind is Rating))
