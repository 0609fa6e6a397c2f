"""Endpoints and remote graders that are slow, busy or broken."""

import math
import re
import time
from email.utils import formatdate

import pytest

from litpost import UsageError
from litpost.graders import BinaryJudge, Endpoint, Panel, Remote
from tests.graders.server import Server, completion

PASS = completion('{"reasoning": "Fine.", "verdict": "PASS"}')


def judged(server, count=1, **options):
    judge = BinaryJudge(Endpoint(f"{server.url}/v1", "judge", **options), "It is kind.")
    keywords = {"prompts": ["Hi"] * count, "completions": [f"Reply {number}" for number in range(count)]}
    return [each["BinaryJudge"] for each in Panel([judge]).grade(keywords)]


@pytest.mark.parametrize("as_date", [False, True])
def test_a_429_is_tried_again_no_sooner_than_it_says(as_date):
    def respond(_):
        wait = formatdate(time.time() + 2.2, usegmt=True) if as_date else "1.2"
        return PASS if len(server.requests) > 1 else (429, {}, ("Retry-After", wait))

    with Server(respond) as server:
        assert judged(server) == [1]
    first, second = server.requests
    assert second["at"] - first["at"] >= 1.19 and second["path"] == "/v1/chat/completions"


@pytest.mark.parametrize(
    "trouble", [(500, {}), (200, b"<html>"), (200, "trickle")], ids=["500", "html", "hang"]
)
def test_a_passing_fault_is_tried_again(trouble):
    with Server([trouble, PASS]) as server:
        [grade] = judged(server, timeout=1)
    assert (grade, grade.reasoning) == (1, "Fine.")


@pytest.mark.parametrize(
    ("answer", "requests", "message"),
    [
        ((500, "overloaded"), 2, "answered 500: .overloaded"),
        ((200, "trickle"), 2, "no answer within 0.5 s"),
        ((401, "bad key"), 1, "answered 401"),
        ((429, {}, ("Retry-After", "86400")), 1, "answered 429"),
        ((307, {}, ("Location", "/elsewhere")), 1, "answered 307"),
        ((200, {"choices": []}), 1, "not a chat completion"),
        (completion(["text"]), 1, "not a chat completion"),
        (completion(None), 2, "could not be read"),
        (completion('{"reasoning": "Hm", "verdict": "MAYBE"}'), 2, "could not be read"),
    ],
)
def test_a_lasting_fault_is_a_failure_and_not_a_zero(answer, requests, message):
    with Server(lambda _: answer) as server:
        [grade] = judged(server, timeout=0.5, attempts=2)
    assert math.isnan(grade) and len(server.requests) == requests
    assert re.search(message, grade.error)


def test_a_malformed_reply_gets_one_repair_that_shows_it():
    with Server([completion("It passes!"), PASS]) as server:
        assert judged(server) == [1]
    _, reply, repair = server.requests[1]["body"]["messages"]
    assert reply["content"] == "It passes!" and '"verdict": <"PASS" or "FAIL" or "NA">' in repair["content"]


def test_concurrency_is_bounded_and_answers_keep_their_order():
    def respond(body):
        time.sleep(0.2)
        return (
            PASS
            if "Reply 3" in body["messages"][0]["content"]
            else completion("{reasoning: no, verdict: FAIL}")
        )

    with Server(respond) as server:
        assert judged(server, 9, concurrency=3) == [0, 0, 0, 1, 0, 0, 0, 0, 0]
    assert server.most_busy == 3


def test_a_service_that_is_down_is_not_asked_about_every_sample():
    with Server(lambda _: (503, {})) as server:
        assert all("503" in each.error for each in judged(server, 100, concurrency=2, attempts=1))
    assert len(server.requests) < 12


def test_a_key_is_sent_only_when_named_and_is_in_no_error(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "hush-1")
    with Server(lambda _: (401, "hush-1 is wrong")) as server:
        judged(server)
        [grade] = judged(server, key_variable="OPENAI_API_KEY")
    assert [each["key"] for each in server.requests] == [None, "Bearer hush-1"] and "hush" not in grade.error


@pytest.mark.parametrize(
    "options",
    [
        {"url": "localhost:8000"},
        {"url": "http://me:hush@127.0.0.1"},
        {"key_variable": "sk-hush"},
        {"attempts": 0},
    ],
)
def test_a_mistake_is_refused_without_showing_a_key(options):
    with pytest.raises(UsageError) as raised:
        Endpoint(**{"url": "http://127.0.0.1", "model": "judge"} | options)
    assert "hush" not in str(raised.value)


def test_a_remote_grader_sends_turns_and_reads_the_reward():
    answers = {
        "a": {"reward": 0.5, "metadata": {"reason": "Half."}},
        "b": {"reward": None},
        "c": {"score": 1},
    }
    keywords = {"prompts": ["Hi"] * 3, "completions": list(answers), "topic": ["x"] * 3, "private": [1] * 3}
    with Server(lambda body: (200, answers[body["turns"][-1]["content"]])) as server:
        panel = Panel([Remote(server.url, columns=["topic"], concurrency=1)])
        half, unscored, failed = (each["Remote"] for each in panel.grade(keywords))
    assert (half, half.reasoning) == (0.5, "Half.") and math.isnan(unscored) and not unscored.error
    assert "no finite 'reward'" in failed.error
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "a"}]
    assert server.requests[0]["path"] == "/score"
    assert server.requests[0]["body"] == {"turns": turns, "metadata": {"topic": "x"}}
