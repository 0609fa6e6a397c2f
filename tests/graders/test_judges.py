import json
import math
import os
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch
from pydantic import BaseModel, Field
from transformers import AutoModelForCausalLM

from litpost import ChatData, UsageError
from litpost.errors import RowError
from litpost.graders import (
    AnswerRelevancy,
    BinaryJudge,
    ContextRelevancy,
    Endpoint,
    Faithfulness,
    LocalModel,
    Panel,
    RangeJudge,
    TemplatedJudge,
)
from litpost.graders.cases import cases_of
from litpost.graders.judges.criteria import Scored
from litpost.graders.judges.retrieval import sentences
from litpost.graders.judges.structured import parsed
from litpost.objectives import Cosine
from tests.graders.server import Server, completion
from tests.processes import wait_until
from tests.support import fit, grpo, prompts, sft
from tests.tiny import tiny_tokenizer

CHAT = [{"role": "system", "content": "Paris is in France."}, {"role": "user", "content": "Where is Paris?"}]
KEYWORDS = {
    "prompts": [CHAT],
    "completions": ["<think>Hush.</think>In France. It costs 3.5 euros!"],
    "documents": [["a", "b", "c", "d"]],
}


def graded(judge, keywords=KEYWORDS):
    return [next(iter(each.values())) for each in Panel([judge]).grade(keywords)]


def asked(build, *replies, keywords=KEYWORDS, **options):
    """The grades, and the prompts that were sent."""
    with Server(
        [
            each if isinstance(each, tuple) else completion(json.dumps({"reasoning": "Why."} | each))
            for each in replies
        ]
    ) as server:
        grades = graded(build(Endpoint(server.url, "judge", **options)), keywords)
    return grades, [each["body"]["messages"][0]["content"] for each in server.requests]


@pytest.mark.parametrize(
    "text",
    [
        '```json\n{"reasoning": "a", "score": 2}\n```',
        'Sure: <json>{"reasoning": "a", "score": 2}</json> Anything else?',
        '{"reasoning": "b", "score": 9}</think>{"reasoning": "a\nb", "score": "2"}',
        '{"score": 2, "reasoning": "cut sh',
        '{"reasoning": "It says </think> and {\\"score\\": 9}", "score": 2}',
    ],
)
def test_a_sloppy_object_is_read(text):
    assert parsed(text, Scored).score == 2


@pytest.mark.parametrize(
    "text",
    [
        "2",
        "",
        '<think>{"reasoning": "a", "score": 2}',
        '{"reasoning": "a", "score": NaN}',
        "[" * 5000,
        '{"reasoning": "a", "score": 1',
        '{"reasoning": "a", "score": 2} It has {"reasoning": "x", "score": 9}',
    ],
)
def test_what_is_no_answer_is_not_read_as_one(text):
    with pytest.raises(ValueError):
        parsed(text, Scored)


@pytest.mark.parametrize(("verdict", "score"), [("PASS", 1), ("fail", 0), ("N/A", math.nan)])
def test_a_binary_judge_sees_the_conversation_and_not_the_thinking(verdict, score):
    example = {"request": "Hi", "reply": "Go away", "reasoning": "Rude.", "verdict": "FAIL"}
    [grade], [prompt] = asked(
        lambda model: BinaryJudge(model, "It is kind.", [example]), {"verdict": verdict}
    )
    np.testing.assert_equal((float(grade), grade.reasoning, grade.error), (score, "Why.", None))
    assert (
        all(part in prompt for part in ("It is kind.", "Go away", "Paris is in", "3.5 euros"))
        and "Hush" not in prompt
    )


def test_a_range_judge_writes_its_steps_once_and_rescales():
    keywords = {"prompts": ["Hi"] * 2, "completions": ["Same"] * 2}
    replies = {"steps": ["Count the commas."]}, {"score": 9}, {"score": 4}
    grades, prompts = asked(
        lambda model: RangeJudge(model, "Clarity", levels={"1-2": "murky"}), *replies, keywords=keywords
    )
    assert grades == [0.75] * 2 and len(prompts) == 3
    assert "Check: Count the commas." in prompts[1] and "1-2 means: murky" in prompts[1]


def test_a_range_judge_takes_the_expected_score_from_log_probabilities():
    rivals = [
        {"token": token, "logprob": math.log(p)}
        for token, p in ((" 4", 0.4), ("4", 0.2), (" 2", 0.2), ("x", 0.2))
    ]
    tokens = [
        {"token": each, "top_logprobs": rivals * (each == " 4")}
        for each in ('{"reasoning": "3", "score":', " 4", "}")
    ]
    reply = completion("".join(each["token"] for each in tokens), logprobs={"content": tokens})
    grades, _ = asked(
        lambda model: RangeJudge(model, "Clarity", steps=[], rescale=False), reply, logprobs=True
    )
    assert grades == [pytest.approx(3.5)]


class Rubric(BaseModel):
    facts: int = Field(description="how many")

    @property
    def score(self):
        return self.facts / 10


def test_a_templated_judge_fills_its_template_and_reads_its_own_type():
    template = "{{ tone }}|{{ request }}|{{ reply }}|{{ row.documents[1] }}|{{ output_schema }}"
    keywords = KEYWORDS | {"completions": ["{{ 7 * 7 }}"]}
    grades, prompts = asked(
        lambda model: TemplatedJudge(model, template, Rubric, {"tone": "Be fair"}),
        {"facts": 3},
        keywords=keywords,
    )
    assert grades == [0.3] and prompts == [
        'Be fair|Where is Paris?|{{ 7 * 7 }}|b|{"facts": <integer: how many>}'
    ]
    with pytest.raises(RowError, match="rubric"):
        TemplatedJudge(Endpoint("http://127.0.0.1", "judge"), "{{ row.rubric }} {{ reply }}").check(
            {"other": 1}
        )


def test_retrieval_judges_give_the_share_that_passes():
    for judge, seen in ((Faithfulness, "Paris is in France"), (AnswerRelevancy, "Where is Paris")):
        grades, prompts = asked(judge, {"verdicts": [True]}, {"verdicts": [True, False]})
        assert grades == [0.5] and seen in prompts[0] and '"2": "It costs 3.5 euros!"' in prompts[0]
    assert asked(ContextRelevancy, {"verdicts": [True, True, False, True]})[0] == [0.75]
    assert asked(AnswerRelevancy, keywords=KEYWORDS | {"completions": [" "]}) == ([0], [])
    with pytest.raises(RowError, match="at least one"):
        ContextRelevancy(Endpoint("http://127.0.0.1", "judge")).check({"documents": []})
    assert sentences("1. Use e.g. this.\n\nWhy? 好。是") == ["1. Use e.g. this.", "Why?", "好。", "是"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda model: BinaryJudge(model, "Kind", [{"reply": "Hi"}]),
            "examples needs a valid request, reply",
        ),
        (lambda model: RangeJudge(model, "Kind", 5, 1), "high must be above low"),
        (lambda model: TemplatedJudge(model, "{{ open"), "not valid Jinja"),
        (lambda model: TemplatedJudge(model, "Rate {reply}"), "must show what is judged"),
        (lambda model: TemplatedJudge(model, "Hi", BaseModel), "must have a score"),
    ],
)
def test_a_mistake_is_refused(build, message):
    with pytest.raises(UsageError, match=message):
        build(Endpoint("http://127.0.0.1", "judge"))


def answer_to(reply):
    return json.dumps(
        {"reasoning": "ok", "verdict": "PASS" if reply == "Y" else "FAIL", "score": 4 if reply == "Y" else 2}
    )


TEMPLATE = "{# output_schema #}Judge {{ reply }}"
YES_AND_NO = {"prompts": ["Hi"] * 2, "completions": ["Y", "N"]}


@pytest.fixture(scope="module")
def judge_folder(tmp_path_factory):
    """A tiny model, taught to answer the judges' own prompts."""
    endpoint = Endpoint("http://127.0.0.1", "judge")
    judges = [
        TemplatedJudge(endpoint, TEMPLATE),
        RangeJudge(endpoint, "Yes", steps=[]),
        BinaryJudge(endpoint, "Yes"),
    ]
    cases = cases_of(["Y", "N"], YES_AND_NO)
    rows = [{"prompt": judges[0].ask(case).prompt, "completion": answer_to(case.reply)} for case in cases]
    rows += [{"prompt": judge.ask(cases[0]).prompt, "completion": answer_to("Y")} for judge in judges[1:]]
    module, folder = sft(lr=2e-2, schedule=Cosine(floor=0.2)), tmp_path_factory.mktemp("judge")
    fit(module, ChatData(rows, batch_size=4), 200)
    module.export(folder)
    return str(folder)


def assert_judges_work(model):
    assert graded(TemplatedJudge(model, TEMPLATE), YES_AND_NO) == [4, 2]
    yes = {"prompts": ["Hi"], "completions": ["Y"]}
    [grade] = graded(BinaryJudge(model, "Yes"), yes)
    assert (grade, grade.reasoning) == (1, "ok")
    [rating] = graded(RangeJudge(model, "Yes", steps=[], rescale=False), yes)
    return rating


def test_judges_work_on_a_local_model_with_its_own_odds(judge_folder):
    rating, tokenizer = assert_judges_work(LocalModel(judge_folder, max_new_tokens=64)), tiny_tokenizer()
    prompt = (
        RangeJudge(Endpoint("http://127.0.0.1", "judge"), "Yes", steps=[])
        .ask(cases_of(["Y"], {"prompts": ["Hi"]})[0])
        .prompt
    )
    start = f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n{answer_to('Y')[:-2]}"
    ids = torch.tensor([tokenizer.encode(f"{start}{score}}}") for score in range(1, 6)])
    log_probs = AutoModelForCausalLM.from_pretrained(judge_folder)(ids).logits[:, -3:-1].log_softmax(-1)
    odds = log_probs.gather(2, ids[:, -2:, None]).sum((1, 2)).softmax(0)
    assert rating == pytest.approx((odds @ torch.arange(1.0, 6)).item(), abs=1e-4) and rating != 4


@pytest.mark.filterwarnings("ignore:A call failed", "ignore:Nothing scored")
def test_a_prompt_too_long_for_a_local_judge_fails_only_its_sample(judge_folder):
    judge = TemplatedJudge(
        LocalModel(judge_folder, max_new_tokens=64), "{# output_schema #}Judge {{ 'Y' * row.size or reply }}"
    )
    history = fit(
        grpo(graders=[judge]),
        [row | {"size": size} for row, size in zip(prompts(2), (1, 2000), strict=True)],
        1,
    )
    assert (history.series("train/reward"), history.series("train/failed")) == ([4], [0.5])


def test_judges_work_against_transformers_serve(judge_folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        Path(sys.executable).with_name("transformers"),
        "serve",
        judge_folder,
        "--host=127.0.0.1",
        f"--port={port}",
    ]
    variables = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_UPDATE_CHECK": "1",
        "OMP_NUM_THREADS": "1",
    }

    def is_up():
        assert server.poll() is None
        try:
            return httpx.get(f"http://127.0.0.1:{port}/health").is_success
        except httpx.TransportError:
            return False

    with subprocess.Popen(command, env=variables) as server:
        try:
            wait_until(is_up)
            assert (
                assert_judges_work(Endpoint(f"http://127.0.0.1:{port}/v1", judge_folder, max_new_tokens=64))
                == 4
            )
        finally:
            server.kill()
