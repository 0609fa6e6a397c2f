import json
import math
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from litpost import ChatData, Evaluator
from litpost.environments import SQLEnvironment
from litpost.environments.sql.answers import Gold
from litpost.environments.sql.generator import generate
from litpost.environments.sql.shaping import closeness
from litpost.errors import RowError

ROW = {"db_id": "shop", "question": "How many items?", "query": "SELECT count(*) FROM item"}
PATH = Path("data #1?/shop/shop.sqlite")
ENDLESS = "WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n)"


@pytest.fixture(autouse=True)
def _shop():
    PATH.parent.mkdir(parents=True)
    with closing(sqlite3.connect(PATH)) as connection, connection:
        connection.executescript('CREATE TABLE item (name TEXT, price REAL); CREATE TABLE "Odd ""one""" (x)')
        connection.executemany(
            "INSERT INTO item VALUES (?, ?)", [(f"n{number}", number / 2) for number in range(30)]
        )


def started(row=ROW, **options):
    environment = SQLEnvironment(PATH.parents[1], **options)
    environment.opening = environment.reset(row)[-1]["content"]
    environment.say = lambda text: environment.step({"role": "assistant", "content": text})
    return environment


@pytest.mark.parametrize(
    ("action", "shown"),
    [
        ("describe: ITEM", "item(name TEXT, price REAL), 30 rows"),
        ('DESCRIBE: odd "one"', 'Odd "one"(x), 0 rows'),
        ("SAMPLE: item", "name | price\n1. n0 | 0.0\n2. n1 | 0.5\n3. n2 | 1.0\n4. n3 | 1.5\n5. n4 | 2.0"),
        ("<think>ANSWER: 1</think>Let me see.\nQUERY: ```sql\nSELECT max(price)\nFROM item;```", "1. 14.5"),
        ("QUERY: WITH t AS (SELECT NULL, x'ff') SELECT * FROM t", "NULL | x'ff'\n1. NULL | x'ff'"),
        ("QUERY: SELECT name FROM item WHERE price < 0", "No rows"),
        ("QUERY: SELECT nope FROM item", "Error: no such column: nope"),
        ("SAMPLE: item; DROP TABLE item", 'Error: there is no such table. Tables: item, Odd "one"'),
        ("Thirty, I think", "Error: write exactly one of DESCRIBE:, SAMPLE:, QUERY: or ANSWER:"),
        ("SAMPLE: item\nANSWER: 30", "Error: write exactly one of DESCRIBE:, SAMPLE:, QUERY: or ANSWER:"),
    ],
)
def test_an_action_is_answered_and_costs_a_step(action, shown):
    step = started().say(action)
    assert (step.observation, step.score, step.done) == (f"{shown}\nSteps left: 14", 0, False)


def test_it_opens_with_only_the_tables_and_shows_twenty_rows():
    environment = started()
    assert environment.opening == 'Tables: item, Odd "one"\nQuestion: How many items?'
    assert "\n20. n19\nand 10 more rows\n" in environment.say("QUERY: SELECT name FROM item").observation
    assert len(environment.say("QUERY: SELECT hex(zeroblob(400000)) FROM item LIMIT 9").observation) < 4100


@pytest.mark.parametrize(
    ("sql", "error"),
    [
        *(
            (sql, "only a SELECT")
            for sql in (
                "DELETE FROM item",
                "WITH t AS (SELECT 1) UPDATE item SET price = 0",
                "DROP TABLE item",
                "CREATE TEMP TABLE t (x)",
                "ATTACH 'other.sqlite' AS other",
                "VACUUM INTO 'copy.sqlite'",
                "PRAGMA writable_schema = 1",
                "BEGIN",
                "-- nothing",
            )
        ),
        ("SELECT * FROM pragma_database_list", ""),
        ("SELECT load_extension('x')", "not authorized"),
        ("SELECT random()", "not authorized"),
        ("SELECT 1; SELECT 2", "one statement"),
        ("SELECT '\0'", "null character"),
        ("SELECT '\ud800'", "surrogates"),
        (f"{ENDLESS} SELECT x FROM n", "too large"),
        (f"{ENDLESS} SELECT count(*) FROM n", "more than 2 seconds"),
        (
            "SELECT ltrim(hex(zeroblob(400000)), replace(hex(zeroblob(30000)), '0', 'x') || '0')",
            "more than 2 seconds",
        ),
        (f"{ENDLESS} SELECT zeroblob(900000) || x FROM n ORDER BY 1", "too much memory"),
        ("SELECT zeroblob(1000000000)", "too big"),
    ],
)
def test_what_is_not_a_modest_read_is_an_error_and_changes_nothing(sql, error):
    environment, before = started(query_seconds=2), PATH.read_bytes()
    observation = environment.say(f"QUERY: {sql}").observation
    assert observation.startswith("Error: ") and error in observation
    assert PATH.read_bytes() == before and [each for each in Path().rglob("*") if each.is_file()] == [PATH]
    assert environment.say("QUERY: SELECT count(*) FROM item").observation.startswith("1. 30\n")


def test_the_budget_ends_an_episode_and_nothing_counts_after_the_end():
    environment = started(budget=2)
    assert [environment.say("hm").done for _ in range(2)] == [False, True]
    assert environment.say("ANSWER: 30").score == 0 and not environment.metrics()["success"]
    environment = started()
    assert [environment.say("ANSWER: 30").score for _ in range(2)] == [1, 0]


def test_shaping_pays_as_stated_and_success_is_reported_apart():
    environment = started(shaping=True)
    actions = [
        "QUERY: SELECT name FROM item",
        "QUERY: SELECT  name FROM item",
        "hm",
        "SAMPLE: item",
        f"QUERY: {ROW['query']}",
    ]
    assert [environment.say(each).score for each in actions] == pytest.approx(
        [0.025, -0.015, -0.005, 0.015, 0.175]
    )
    assert environment.say("ANSWER: 29").score == 0
    assert environment.metrics()["success"] == 0 and environment.metrics()["shaping"] == pytest.approx(0.195)
    environment = started(shaping=True, budget=99)
    assert sum(environment.say("hm").score for _ in range(60)) == pytest.approx(-0.2)
    assert closeness([["a", 5], ["b", 1]], [["A", 3]]) == pytest.approx(
        0.125 + 0.5 / 5 + 0.25 / (1 + math.log(3))
    )


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ([[42]], ["42", " 42.0", "[42]"], ["42.9", "41", "", "nan", "42 43", "42, 42", "1e99999999"]),
        ([[1234567]], ["1,234,567"], ["1234568"]),
        ([[3.15]], ["3.14"], ["3.1", "inf"]),
        ([[0.0]], ["0", "1e-10"], ["0.001"]),
        ([["New  York, NY"]], ["new york, ny", '"New York, NY"'], ["New York"]),
        ([["a, b"], ["c"]], ["c | a, b", "a, b\nc"], ["a, b, c"]),
        ([["007"]], ["007"], ["7"]),
        ([[None]], ["null"], ["0"]),
        ([["a"], ["b"], ["a"]], ["B, a, a", '["a", "a", "b"]', "a\nb\na"], ["a, b", "a, b, b"]),
        ([["a", 1.0], ["b", 2.0]], ['[["b", 2], ["a", 1.001]]', "b | 2\na | 1"], ["a, 2, b, 1"]),
        ([[100.0], [101.5]], ["100.9, 99.5"], ["99.5, 99.5"]),
    ],
)
def test_answers_are_checked_by_type(gold, right, wrong):
    assert [each for each in right + wrong if Gold(gold).accepts(each)] == right


cells = (
    st.none()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text(st.sampled_from('a1 ,|\n"[]é'), max_size=4)
)


@given(
    st.integers(1, 3).flatmap(
        lambda width: st.lists(st.lists(cells, min_size=width, max_size=width), min_size=1, max_size=4)
    )
)
def test_the_oracles_answer_is_right_in_any_order_and_wrong_with_a_row_more(rows):
    assert Gold(rows).accepts(Gold(rows[::-1]).text())
    assert not Gold(rows).accepts(Gold([*rows, ["zz"] * len(rows[0])]).text())


def test_a_curated_record_and_its_answer_type_are_read():
    row = {"database_name": "shop", "question_text": "?", "gold_sql": "SELECT '200'", "answer_type": "float"}
    assert started(row).say("ANSWER: 201").score == 1
    assert [
        started(ROW | {"query": "SELECT 2014.0"}).say(f"ANSWER: {year}").score for year in (2014, 2013)
    ] == [1, 0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"db_id": "../shop"}, "a plain name"),
        ({"db_id": "other"}, "does not exist"),
        ({"query": "SELECT nope"}, "gold query fails"),
        ({"query": "SELECT 1 WHERE 0"}, "gives no rows"),
        ({"question": None}, "needs text in 'question'"),
    ],
)
def test_a_bad_row_is_refused_before_training(change, message):
    with pytest.raises(RowError, match=message):
        SQLEnvironment(PATH.parents[1]).check(ROW | change)


def test_on_generated_questions_the_oracle_is_always_right_and_chance_rarely():
    rows = generate(Path("first"), "db", 120)
    assert rows == generate(Path("second"), "db", 120) != generate(Path("third"), "db", 120, seed=1)
    Path("dev.json").write_text(json.dumps(rows, indent=1))
    for budget in (2, 15):
        evaluate = Evaluator(ChatData(validation="dev.json"), environment=SQLEnvironment("first", budget))
        assert evaluate("oracle").metrics["environment/success"] == 1
    first, second = (evaluate("random") for _ in range(2))
    assert first.metrics == second.metrics and first.metrics["environment/answered"] == 1
    assert first.metrics["environment/success"] < 0.1


def test_the_command_writes_transcripts_that_replay():
    command = [
        sys.executable,
        "-m",
        "litpost.environments.sql",
        "sql",
        "--train=4",
        "--validation=4",
        "--demonstrations=8",
    ]
    subprocess.run(command, check=True)
    rows = generate(Path("again"), "demonstrations", 8)
    for row, line in zip(rows, Path("sql/demonstrations.jsonl").read_text().splitlines(), strict=True):
        messages, environment = json.loads(line)["messages"], SQLEnvironment("sql/database", budget=5)
        assert environment.reset(row) == messages[:2]
        steps = [environment.step(each) for each in messages[2::2]]
        assert [each.observation for each in steps] == [*(each["content"] for each in messages[3::2]), None]
        assert steps[-1].score == 1
