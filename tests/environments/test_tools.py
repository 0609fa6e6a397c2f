import asyncio
import json
from pathlib import Path

import pytest
import trl
from trl.chat_template_utils import qwen3_template

from litpost import UsageError
from litpost.data import ChatFormat
from litpost.data.tool_calls import tool_call
from litpost.environments import Tools
from litpost.rollout import ModelAgent, Occasion, Player
from litpost.sampling import SamplingRules
from tests.puppet import Puppet
from tests.tiny import tiny_tokenizer

# Each template's end of a turn with calls, and its other special tokens.
TEMPLATES = {
    "qwen2_5": ["<|im_end|>"],
    "qwen3": ["<|im_end|>"],
    "qwen3_coder": ["<|im_end|>"],
    "llama3_1": ["<|eot_id|>"],
    "mistral_nemo": ["<|im_end|>", "[TOOL_CALLS]"],
    "mistral_medium_3_5": ["<|im_end|>", "[TOOL_CALLS]", "[ARGS]"],
}


def repeat(text: str, times: int) -> str:
    """Repeats a text.

    Args:
        text: What to repeat.
        times: How often.
    """
    return text * times


async def halve(number: float) -> dict:
    """Divides a number by two.

    Args:
        number: Any but 0.
    """
    await asyncio.sleep(0)
    return {"half": 1 / (2 / number)}


def tokenizer_of(name):
    template = (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()
    return tiny_tokenizer(template, controls=TEMPLATES.get(name, ()))


def play(tokenizer, environment, texts, end="<|im_end|>", row=None, graders=None, **template_kwargs):
    chat = ChatFormat(tokenizer, template_kwargs)
    player = Player(graders or [lambda completions: [1] * len(completions)], None, environment, None, 5, 0)
    puppet = Puppet([tokenizer.encode(text.removesuffix(end) + end) for text in texts])
    agent = ModelAgent(puppet, chat, SamplingRules(999, stop_ids=tuple(tokenizer.encode(end))))
    [trajectory] = player.play(agent, [player.encode(row or {"prompt": "Go"}, chat)], 1, Occasion((0,)))
    return trajectory


def hermes(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize("name", TEMPLATES)
def test_calls_are_read_and_answered_in_the_models_own_format(name):
    tokenizer, tools, end = tokenizer_of(name), Tools([repeat, halve]), TEMPLATES[name][0]
    calls = [tool_call("repeat", {"text": '7\n"<x>', "times": 2}, 0), tool_call("halve", {"number": 3}, 1)]
    calls = calls[: 1 if "llama" in name else 2]
    asked, turn = (
        [{"role": "user", "content": "Go"}],
        {"role": "assistant", "content": "", "tool_calls": calls},
    )
    opening = tokenizer.apply_chat_template(asked, tools.tools, tokenize=False, add_generation_prompt=True)
    results = [
        {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": content}
        for call, content in zip(calls, ['7\n"<x>7\n"<x>', '{"half": 1.5}'], strict=False)
    ]
    whole = tokenizer.apply_chat_template(
        [*asked, turn, *results], tools.tools, tokenize=False, add_generation_prompt=True
    )

    trajectory = play(tokenizer, tools, [whole.removeprefix(opening).partition(end)[0], "Done"], end)
    assert trajectory.messages == [*asked, turn, *results, {"role": "assistant", "content": "Done"}]
    assert tokenizer.decode(trajectory.sequences[0].ids) == f"{whole}Done{end}"
    assert trajectory.metrics == {"tool_calls": len(calls), "tool_errors": 0}


def test_a_tokenizers_own_response_template_is_used():
    tokenizer = tokenizer_of("qwen3")
    tokenizer.response_template = qwen3_template
    trajectory = play(tokenizer, Tools([halve]), ["<think>Hm</think>" + hermes("halve", number=1), "Done"])
    assert trajectory.messages[2]["content"] == '{"half": 0.5}'


def test_a_wrong_call_goes_back_to_the_model_and_an_unreadable_one_is_text():
    wrong = [
        hermes("triple"),
        hermes("halve", number="many"),
        hermes("halve", number=0),
        hermes("repeat", text="a"),
    ]
    trajectory = play(
        tokenizer_of("qwen2_5"), Tools([repeat, halve]), ["\n".join(wrong), '<tool_call>\n{"name": ']
    )
    errors = [json.loads(each["content"])["error"] for each in trajectory.messages if each["role"] == "tool"]
    for error, expected in zip(
        errors, ["no tool 'triple'", "number: Input should", "by zero", "times: Missing"], strict=True
    ):
        assert expected in error
    assert trajectory.metrics["tool_errors"] == 4 and "tool_calls" not in trajectory.messages[-1]


def test_a_call_within_thinking_is_not_made_and_template_options_reach_every_turn():
    turns = [f"<think>{hermes('halve', number=8)}</think>{hermes('halve', number=1)}", "Done"]
    tokenizer = tokenizer_of("qwen3")
    trajectory = play(tokenizer, Tools([halve]), turns, enable_thinking=False)
    assert trajectory.metrics["tool_calls"] == 1
    assert tokenizer.decode(trajectory.sequences[0].ids).count("assistant\n<think>\n\n</think>\n\n") == 2


class Counter:
    """As it would be written for TRL."""

    def reset(self, goal, **kwargs) -> str:
        self.count, self.goal = 0, goal
        return f" Reach {goal}."

    def step(self, size: int) -> int:
        """Adds to the count.

        Args:
            size: How much.
        """
        self.count += size
        return self.count

    async def get_reward(self) -> float:
        return 10.0 * (self.count == self.goal)


@pytest.mark.parametrize("environment", [Counter, {"counter": Counter}])
def test_a_class_written_for_trl_works_unchanged(environment):
    def count(environments, completions):
        assert [each["role"] for each in completions[0]] == ["assistant", "tool"] * 2 + ["assistant"]
        return [each.count for each in environments]

    turns, row = (
        [hermes("step", size=1), hermes("step", size=2), "Done"],
        {"prompt": "Go.", "goal": 3, "environment": "counter"},
    )
    trajectory = play(tokenizer_of("qwen2_5"), environment, turns, row=row, graders=[count])
    assert trajectory.messages[0]["content"] == "Go. Reach 3."
    assert (trajectory.turn_scores, trajectory.reward) == ([0, 0, 10], 13)


def test_what_cannot_work_is_refused():
    with pytest.raises(UsageError, match="needs type hints and a docstring"):
        Tools([lambda text: text])
    with pytest.raises(UsageError, match="cannot be used with tools"):
        play(tiny_tokenizer(), Tools([halve]), ["Hi"])
    with pytest.raises(UsageError, match="Give the tokenizer a response_template"):
        play(tokenizer_of("lfm2_2_5"), Tools([halve]), ["Hi"])
