"""The SQL environment."""

import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path

from litpost.data import Row
from litpost.data.chat import Message
from litpost.data.rows import has, without_reasoning
from litpost.environments.interface import Environment, Step
from litpost.environments.sql.answers import Gold, cell_text
from litpost.environments.sql.database import Database, QueryError, Result, quoted
from litpost.environments.sql.shaping import Shaping
from litpost.errors import RowError, require, require_count

INSTRUCTIONS = """Answer a question about a SQLite database. Write one action in each turn:
DESCRIBE: table
SAMPLE: table
QUERY: one SELECT statement
ANSWER: the value, values separated by commas, or a JSON array of rows"""

_ACTION = re.compile(r"^[ \t]*(DESCRIBE|SAMPLE|QUERY|ANSWER)[ \t]*:", re.IGNORECASE | re.MULTILINE)
_SAMPLED_ROWS, _SHOWN_ROWS, _SHOWN_CELL, _SHOWN_CHARACTERS = 5, 20, 200, 4000
# Spider's names for the columns, and those of SQLEnv's curated files.
_NAMES = (("question", "question_text", "prompt"), ("db_id", "database_name"), ("query", "gold_sql"))


class SQLEnvironment(Environment):
    """The model knows only the names of the tables, explores, and answers with a value. Right earns 1.

    Args:
        databases: A folder that holds `<db_id>/<db_id>.sqlite`, as Spider's `database` does.
        budget: The episode ends, unanswered, with this many actions other than ANSWER.
        shaping: Add small rewards for working queries and for nearing the answer.
        query_seconds: The longest that a query may take.
    """

    baselines = ("random", "oracle")

    def __init__(
        self, databases: str | PathLike, budget: int = 15, shaping: bool = False, query_seconds: float = 5.0
    ) -> None:
        self._folder = Path(databases).expanduser().resolve()
        require(self._folder.is_dir(), f"The folder of databases, {databases}, does not exist.")
        require_count("budget", budget)
        require(query_seconds > 0, f"query_seconds must be above 0; got {query_seconds}.")
        self.budget = budget
        self.shaping = shaping
        self.query_seconds = query_seconds

    def check(self, row: Row) -> None:
        self._load(row)

    def reset(self, row: Row) -> list[Message]:
        question, self._database, self._gold_sql, gold = self._load(row)
        self._gold = Gold.typed(gold.rows, row.get("answer_type"))
        self._tables = {name.casefold(): name for name in self._database.tables()}
        read = sorted({name.casefold() for name in gold.tables} & self._tables.keys())
        self._gold_tables = [self._tables[name] for name in sorted(read, key=self._gold_sql.casefold().find)]
        self._account = Shaping(gold.rows)
        self._steps = self._errors = 0
        self._is_right = self._has_answered = False
        self._cells_seen: list[str] = []
        opening = f"Tables: {', '.join(self._tables.values())}\nQuestion: {question}"
        return [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": opening}]

    def step(self, message: Message) -> Step:
        if self._has_answered or self._steps >= self.budget:
            return Step(score=0.0)
        _, *parts = _ACTION.split(without_reasoning(message["content"]))
        action, argument = (parts[0].upper(), parts[1].strip()) if len(parts) == 2 else ("", "")
        if action == "ANSWER":
            self._has_answered, self._is_right = True, self._gold.accepts(argument)
            return Step(score=float(self._is_right))
        self._steps += 1
        try:
            shown, result = self._explore(action, argument)
        except QueryError as error:
            shown, result = f"Error: {error}", None
            self._errors += 1
        rows = result.rows if result and action == "QUERY" else None
        pay = self._account.pay(
            f"{action} {argument if action == 'QUERY' else argument.casefold()}", bool(result), rows
        )
        observation = f"{_cut(shown, _SHOWN_CHARACTERS)}\nSteps left: {self.budget - self._steps}"
        return Step(observation, pay if self.shaping else 0.0, done=self._steps >= self.budget)

    def metrics(self) -> Mapping[str, float]:
        figures = {
            "success": self._is_right,
            "answered": self._has_answered,
            "steps": self._steps,
            "errors": self._errors,
        }
        shaped = {
            "shaping": self._account.total,
            "operational": self._account.operational,
            "progress": self._account.progress,
        }
        return figures | (shaped if self.shaping else {})

    def act(self, baseline: str) -> str:
        is_last_chance = self.budget - self._steps <= 1
        if baseline == "oracle":
            plan = [*(f"DESCRIBE: {table}" for table in self._gold_tables), f"QUERY: {self._gold_sql}"]
            plan = plan[max(len(plan) - self.budget + 1, 0) :]
            return plan[self._steps] if self._steps < len(plan) else f"ANSWER: {self._gold.text()}"
        if is_last_chance or not self._tables:
            return f"ANSWER: {self.rng.choice(self._cells_seen or ['0'])}"
        table = self.rng.choice(list(self._tables.values()))
        return str(
            self.rng.choice(
                [f"DESCRIBE: {table}", f"SAMPLE: {table}", f"QUERY: SELECT * FROM {quoted(table)}"]
            )
        )

    def _explore(self, action: str, argument: str) -> tuple[str, Result]:
        if not action:
            raise QueryError("write exactly one of DESCRIBE:, SAMPLE:, QUERY: or ANSWER:")
        if action == "QUERY":
            is_fenced = argument.startswith("`") and argument.endswith("`")
            result = self._database.query(
                re.sub("^sql", "", argument.strip("`"), flags=re.IGNORECASE) if is_fenced else argument
            )
            return self._shown(result), result
        table = self._tables.get(argument.casefold()) or self._tables.get(argument.strip("\"'`;").casefold())
        if table is None:
            raise QueryError(f"there is no such table. Tables: {', '.join(self._tables.values())}")
        if action == "SAMPLE":
            result = self._database.remembered(f"SELECT * FROM {quoted(table)} LIMIT {_SAMPLED_ROWS}")
            return self._shown(result), result
        result = self._database.remembered(f"SELECT count(*) FROM {quoted(table)}")
        columns = ", ".join(f"{name} {kind}".strip() for name, kind in self._database.columns(table))
        return f"{table}({columns}), {result.rows[0][0]} rows", result

    def _shown(self, result: Result) -> str:
        rows = [[_cut(cell_text(cell), _SHOWN_CELL) for cell in row] for row in result.rows[:_SHOWN_ROWS]]
        self._cells_seen += [cell for row in rows for cell in row]
        lines = [f"{number}. {' | '.join(row)}" for number, row in enumerate(rows, 1)] or ["No rows"]
        header = [" | ".join(result.columns)] if len(result.columns) > 1 else []
        more = [f"and {len(result.rows) - len(rows)} more rows"] if len(result.rows) > len(rows) else []
        return "\n".join([*header, *lines, *more])

    def _load(self, row: Row) -> tuple[str, Database, str, Result]:
        question, name, sql = (_column(row, names) for names in _NAMES)
        if Path(name).name != name or name == "..":
            raise RowError(f"its database must be a plain name, not {name!r}")
        database = Database(self._folder / name / f"{name}.sqlite", self.query_seconds)
        if not database.path.is_file():
            raise RowError(f"its database, {database.path}, does not exist")
        try:
            gold = database.remembered(sql)
        except QueryError as error:
            raise RowError(f"its gold query fails: {error}") from None
        if not gold.rows:
            raise RowError("its gold query gives no rows, so there is no value to answer with")
        return question, database, sql, gold


def _column(row: Row, names: tuple[str, ...]) -> str:
    value = next((row[name] for name in names if has(row, name)), None)
    if not isinstance(value, str) or not value.strip():
        raise RowError(
            f"SQLEnvironment needs text in {names[0]!r}; its columns are {', '.join(map(repr, row))}"
        )
    return value


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}... (cut)"
