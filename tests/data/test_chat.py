import re
from importlib.resources import files

import pytest
from tokenizers import AddedToken

from litpost import UsageError
from litpost.data import ChatFormat, Demonstration, Prompt
from litpost.errors import RowError
from tests.support import chat
from tests.tiny import BOS, CHATML, EOS, TURN_END, tiny_tokenizer

TERMINATORS = {
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "llama3": "<|eot_id|>",
    "llama3_1": "<|eot_id|>",
    "llama3_2": "<|eot_id|>",
    "gemma": "<end_of_turn>",
    "gemma3": "<end_of_turn>",
    "mistral": "</s>",
    "mistral_7b_v0_3": "</s>",
    "phi3": "<|end|>",
    "phi3_5": "<|end|>",
    "phi4": "<|im_end|>",
    "phi4_mini": "<|end|>",
    "mistral_nemo": "</s>",
    "smollm2": "<|im_end|>",
    "smollm3": "<|im_end|>",
}
STOCK_TEMPLATES = pytest.mark.parametrize(("name", "terminator"), TERMINATORS.items())
TOOL_CALL = {"type": "function", "id": "abcdefghi", "function": {"name": "lookup", "arguments": {"x": 1}}}


def stock(name, **template_kwargs):
    """A published template, from the copies that TRL ships, on a tokenizer that adds a BOS of its own."""
    template = (files("trl") / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")
    controls = sorted(set(re.findall(r"<\|\w+\|>|<\w+_of_turn>|\[/?INST\]", template)))
    return ChatFormat(
        tiny_tokenizer(template, adds_bos=True, controls=controls, eos_token="</s>"), template_kwargs
    )


def trained_text(row, chat_format):
    sequences = Demonstration.from_row(row, chat_format).sequences
    return "".join(chat_format.tokenizer.decode(each.ids[each.trained]) for each in sequences)


@STOCK_TEMPLATES
def test_labels_decode_to_the_replies_and_their_terminators(name, terminator):
    row = {"messages": chat("Héllo", "Héllo back", "Repeat: assistant", "assistant")}
    assert trained_text(row, stock(name)) == f"Héllo back{terminator}assistant{terminator}"


@STOCK_TEMPLATES
@pytest.mark.parametrize("reply", ["", " ", "Fine \n", "\n Fine"])
def test_nothing_else_is_labelled_around_an_empty_or_padded_reply(name, terminator, reply):
    text = trained_text({"messages": chat("One", reply, "Two", "Done")}, stock(name))
    first, second, rest = text.split(terminator)
    assert (first.strip(), second, rest) == (reply.strip(), "Done", "")


@STOCK_TEMPLATES
def test_training_reads_the_prompt_that_sampling_would_with_one_bos_at_most(name, terminator):
    chat_format = stock(name)
    history = [*([] if name == "gemma" else [{"role": "system", "content": "Be kind"}]), *chat("A", "B", "C")]
    prompt = Prompt.from_row({"prompt": history}, chat_format).ids.tolist()
    trained = Demonstration.from_row({"prompt": history, "completion": "D"}, chat_format).sequences[-1]
    assert trained.ids[: len(prompt)].tolist() == prompt
    assert (
        prompt == chat_format.tokenizer.apply_chat_template(history, add_generation_prompt=True)["input_ids"]
    )
    assert BOS not in trained.ids[1:]
    assert chat_format.tokenizer.decode(trained.ids[trained.trained]) == f"D{terminator}"


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "llama3_1", "llama3_2", "mistral_7b_v0_3", "mistral_nemo"]
)
def test_tool_calls_are_trained_and_tool_output_is_not(name):
    messages = [
        {"role": "user", "content": "Question"},
        {"role": "assistant", "content": None, "tool_calls": [TOOL_CALL]},
        {"role": "tool", "tool_call_id": "abcdefghi", "content": "Output"},
        {"role": "assistant", "content": "Answer"},
    ]
    text = trained_text({"messages": messages}, stock(name))
    assert "lookup" in text and "Answer" in text and text.count(TERMINATORS[name]) == 2
    assert not any(word in text for word in ("Question", "Output", "assistant", "user"))


def test_reasoning_that_later_turns_drop_is_trained_in_its_own_context():
    chat_format = stock("qwen3")
    row = {"messages": chat("Q1", "<think>\nHmm\n</think>\n\nA1", "Q2", "<think>\nAha\n</think>\n\nA2")}
    first, second = Demonstration.from_row(row, chat_format).sequences
    decode = chat_format.tokenizer.decode
    assert decode(first.ids[first.trained]) == "<think>\nHmm\n</think>\n\nA1<|im_end|>"
    assert decode(second.ids[second.trained]) == "<think>\nAha\n</think>\n\nA2<|im_end|>"
    assert "Hmm" not in decode(second.ids)


@STOCK_TEMPLATES
def test_thinking_turns_are_trained_whole(name, terminator):
    replies = [
        f"<think>\n{thought}\n</think>\n\n{answer}" for thought, answer in (("Hmm", "A1"), ("Aha", "A2"))
    ]
    row = {"messages": chat("Q1", replies[0], "Q2", replies[1])}
    assert trained_text(row, stock(name)) == terminator.join([*replies, ""])


@STOCK_TEMPLATES
def test_a_tool_call_is_trained_as_the_template_writes_it_or_is_refused(name, terminator):
    chat_format, messages = (
        stock(name),
        [*chat("Question"), {"role": "assistant", "content": "", "tool_calls": [TOOL_CALL]}],
    )
    if "tool_calls" not in chat_format.tokenizer.chat_template:
        with pytest.raises(RowError, match=r"would leave out\. Set chat_template to chatml"):
            trained_text({"messages": messages}, chat_format)
        return
    text, whole = (
        trained_text({"messages": messages}, chat_format),
        chat_format.tokenizer.apply_chat_template(messages, tokenize=False),
    )
    assert whole.rstrip().endswith(text) and text.endswith(terminator)
    assert '"lookup"' in text and '{"x": 1}' in text and not re.search("Question|assistant", text)


def test_template_arguments_pass_through():
    chat_format = stock("qwen3", enable_thinking=False)
    assert chat_format.tokenizer.decode(chat_format.prompt("Hi")).endswith("<think>\n\n</think>\n\n")


def test_terminators_are_trained_when_they_are_also_the_pad_token():
    chat_format = ChatFormat(tiny_tokenizer())
    assert chat_format.tokenizer.pad_token_id == chat_format.tokenizer.eos_token_id == TURN_END
    [sequence] = Demonstration.from_row({"messages": chat("a", "b", "c", "d")}, chat_format).sequences
    assert sequence.trained[sequence.ids == TURN_END].tolist() == [False, True, False, True]


def test_a_role_marker_that_swallows_whitespace_is_not_labelled():
    template = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|im_end|>{% endfor %}"
    tokenizer = tiny_tokenizer(
        template, controls=["<|user|>", AddedToken("<|assistant|>", rstrip=True, special=True)]
    )
    assert trained_text({"messages": chat("a", "  b")}, ChatFormat(tokenizer)) == "b<|im_end|>"


def test_a_template_with_no_terminator_still_teaches_the_model_to_stop():
    tokenizer = tiny_tokenizer(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", eos_token="</s>"
    )
    assert trained_text({"messages": chat("a", "b", "c", "d")}, ChatFormat(tokenizer)) == "b\n</s>d\n</s>"


@pytest.mark.parametrize("text", ["abc", "<s>abc", "abc</s>"])
def test_text_gets_one_bos_and_one_eos(text):
    tokenizer = tiny_tokenizer(adds_bos=True, eos_token="</s>")
    [sequence] = Demonstration.from_row({"text": text}, ChatFormat(tokenizer)).sequences
    assert sequence.ids.tolist() == [BOS, *tokenizer.convert_tokens_to_ids(list("abc")), EOS]
    assert sequence.trained.tolist() == [False, True, True, True, True]


@pytest.mark.parametrize(
    ("template", "raw", "expected"),
    [
        (CHATML, False, "<|im_start|>user\n2+2=<|im_end|>\n<|im_start|>assistant\n"),
        (CHATML, True, "<s>2+2="),
        (None, False, "<s>2+2="),
    ],
)
def test_a_string_prompt_is_a_user_turn_unless_it_is_raw(template, raw, expected):
    chat_format = ChatFormat(tiny_tokenizer(template, adds_bos=True), raw_prompts=raw)
    row = {"prompt": "2+2=", "completion": " 4"}
    [sequence] = Demonstration.from_row(row, chat_format).sequences
    decode = chat_format.tokenizer.decode
    assert (
        decode(Prompt.from_row(row, chat_format).ids) == decode(sequence.ids[~sequence.trained]) == expected
    )
    assert decode(sequence.ids[sequence.trained]) == " 4<|im_end|>"


def test_a_prompt_that_ends_in_an_assistant_turn_is_continued():
    chat_format = ChatFormat(tiny_tokenizer())
    assert chat_format.tokenizer.decode(chat_format.prompt(chat("Hi", "Let me"))).endswith(
        "assistant\nLet me"
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "a"}, "but has 'question'"),
        ({"prompt": "a", "completion": None}, r"'completion' \(null\)"),
        ({"messages": "hello"}, "list of at least one message"),
        ({"messages": chat("only a question")}, "no assistant turn"),
        ({"messages": [{"role": "Assistant", "content": "a"}]}, "has the role 'Assistant'"),
        ({"messages": [{"role": "user", "content": 5}]}, "needs a string"),
        ({"messages": [*chat("a"), {"role": "assistant", "content": "b", "weight": 0.5}]}, "'weight'"),
        ({"messages": chat("a", "b"), "prompt": "a", "completion": "b"}, "as well as"),
        ({"prompt": "a", "completion": 5}, "must be a string"),
        ({"prompt": "a", "completion": None, "text": "b"}, "'text' without those"),
        ({"prompt": chat("a", "It is"), "completion": " 4"}, "ends in an assistant turn"),
        ({"messages": [*chat("a"), {"role": "assistant", "tool_calls": [TOOL_CALL]}]}, "would leave out"),
        ({"messages": chat("a", "b"), "tools": [TOOL_CALL]}, "would leave out"),
        (
            {"messages": [*chat("a"), {"role": "assistant", "content": "b", "thinking": "Hmm"}]},
            "leaves out the reply's reasoning",
        ),
        ({"prompt": "a", "completion": "b", "label": False}, "not to be imitated"),
        ({"text": ""}, "no assistant turn or text"),
        ({"text": "\ud83d"}, "surrogate"),
    ],
)
def test_a_bad_row_is_refused_with_its_cause(row, message):
    with pytest.raises(RowError, match=message):
        Demonstration.from_row(row, ChatFormat(tiny_tokenizer(adds_bos=True)))


def test_what_a_template_refuses_is_reported():
    with pytest.raises(RowError, match="System role not supported"):
        Demonstration.from_row(
            {"messages": [{"role": "system", "content": "a"}, *chat("b", "c")]}, stock("gemma")
        )
    with pytest.raises(UsageError, match="no chat template"):
        Demonstration.from_row({"messages": chat("a", "b")}, ChatFormat(tiny_tokenizer(None)))
