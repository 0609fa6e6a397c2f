"""Small random databases, and questions about them from templates."""

import random
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

DIFFICULTIES = ("easy", "medium", "hard")
_NAMES = """Amber Basil Cedar Delta Echo Fern Ginger Hazel Iris Jade Kite Lotus Maple Nova Olive Pearl
Quartz Ruby Sage Tango Umber Violet Willow Xenon Yarrow Zephyr
Atlas Birch Comet Dune Ember Flint""".split()  # noqa: SIM905
_CITIES = ("Oslo", "Lima", "Cairo", "Paris", "Tokyo", "Delhi", "Rome", "Quito")


class _Theme(NamedTuple):
    """Each of `amounts` and `kind` is a question's word, then the names that its column may have."""

    thing: str
    owner: str
    amounts: tuple[tuple[str, ...], tuple[str, ...]]
    kind: tuple[str, ...]
    kinds: tuple[str, ...]


_THEMES = (
    _Theme("product", "supplier", (("price", "cost", "unit_price"), ("stock", "in_stock", "quantity")),
           ("color", "colour", "shade"), ("red", "blue", "green", "black")),
    _Theme("student", "school", (("score", "exam_score", "points"), ("age", "age_years", "years_old")),
           ("subject", "major", "course"), ("math", "art", "law", "music")),
    _Theme("book", "publisher", (("length", "pages", "page_count"), ("price", "list_price", "cost")),
           ("genre", "category", "book_genre"), ("crime", "poetry", "travel", "history")),
    _Theme("animal", "zoo", (("weight", "weight_kg", "mass"), ("age", "age_years", "years_old")),
           ("species", "kind", "animal_type"), ("lion", "zebra", "bear", "wolf")),
    _Theme("player", "team", (("salary", "wage", "pay"), ("height", "height_cm", "stature")),
           ("position", "role", "spot"), ("keeper", "defender", "striker", "winger")),
    _Theme("ship", "port", (("speed", "top_speed", "knots"), ("capacity", "tonnage", "max_load")),
           ("type", "ship_type", "class"), ("ferry", "tanker", "yacht", "barge")),
    _Theme("film", "studio", (("budget", "cost", "total_budget"), ("length", "minutes", "runtime")),
           ("genre", "category", "style"), ("drama", "comedy", "horror", "western")),
    _Theme("employee", "office", (("salary", "pay", "monthly_salary"), ("bonus", "extra_pay", "year_bonus")),
           ("job", "title", "role"), ("clerk", "driver", "cook", "guard")),
)  # fmt: skip


@dataclass
class _World:
    theme: _Theme
    label: str
    amounts: list[str]
    kind: str
    things: list[tuple[Any, ...]]
    owners: list[tuple[Any, ...]]


def generate(
    folder: Path, prefix: str, count: int, seed: int = 0, difficulties: tuple[str, ...] = DIFFICULTIES
) -> list[dict[str, str]]:
    """`count` rows in Spider's layout, four for each database that it writes in `folder`.

    Another `prefix` or `seed` gives other databases.
    """
    rng = random.Random(f"{prefix} {seed}")
    rows: list[dict[str, str]] = []
    while len(rows) < count:
        name, world = f"{prefix}_{len(rows) // 4:04}", _world(rng)
        _write(folder / name / f"{name}.sqlite", world)
        suitable = [each for each in _questions(world, rng) if each[0] in difficulties]
        for difficulty, question, query in rng.sample(suitable, 4):
            rows.append({"db_id": name, "question": question, "query": query, "difficulty": difficulty})
    return rows[:count]


def _world(rng: random.Random) -> _World:
    theme, size = rng.choice(_THEMES), rng.randint(8, 24)
    names = rng.sample(_NAMES, size + 3)
    owners = list(zip((1, 2, 3), names[size:], rng.sample(_CITIES, 3), strict=True))
    # No two amounts are equal, so that "the highest" has one answer.
    first, second = (rng.sample(range(10, 100), size) for _ in range(2))
    things = [
        (index + 1, names[index], rng.choice(theme.kinds), first[index], second[index], rng.randint(1, 3))
        for index in range(size)
    ]
    label = rng.choice(("name", f"{theme.thing}_name"))
    return _World(
        theme, label, [rng.choice(each) for each in theme.amounts], rng.choice(theme.kind), things, owners
    )


def _write(path: Path, world: _World) -> None:
    thing, owner = world.theme.thing, world.theme.owner
    path.parent.mkdir(parents=True)
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("PRAGMA synchronous=OFF")
        numbers = ", ".join(f"{name} INT" for name in (*world.amounts, f"{owner}_id"))
        connection.execute(
            f"CREATE TABLE {thing}s (id INT, {world.label} TEXT, {world.kind} TEXT, {numbers})"
        )
        connection.execute(f"CREATE TABLE {owner}s (id INT, name TEXT, city TEXT)")
        connection.executemany(f"INSERT INTO {thing}s VALUES (?, ?, ?, ?, ?, ?)", world.things)
        connection.executemany(f"INSERT INTO {owner}s VALUES (?, ?, ?)", world.owners)


def _questions(world: _World, rng: random.Random) -> Iterator[tuple[str, str, str]]:
    """Difficulty, question and gold query. Each has an answer, since its values come from a real row."""
    theme, which = world.theme, rng.randrange(2)
    thing, owner, table = theme.thing, theme.owner, f"{theme.thing}s"
    word, amount, kind_word, kind, label = (
        theme.amounts[which][0],
        world.amounts[which],
        theme.kind[0],
        world.kind,
        world.label,
    )
    _, name, value, *_, owner_id = rng.choice(world.things)
    _, owner_name, city = world.owners[owner_id - 1]
    extreme, function, order = rng.choice((("highest", "MAX", "DESC"), ("lowest", "MIN", "ASC")))
    total, aggregate = rng.choice((("total", "SUM"), ("average", "AVG")))
    side, sign = rng.choice((("above", ">"), ("below", "<")))
    bound = sorted(row[3 + which] for row in world.things)[rng.randrange(2, len(world.things) - 2)]
    of_kind = f"FROM {table} WHERE {kind} = '{value}'"
    joined = f"FROM {table} a JOIN {owner}s b ON a.{owner}_id = b.id"
    yield from (
        ("easy", f"How many {table} are there?", f"SELECT COUNT(*) FROM {table}"),
        (
            "easy",
            f"What is the {extreme} {word} of any {thing}?",
            f"SELECT {function}({amount}) FROM {table}",
        ),
        ("easy", f"What is the {total} {word} of all {table}?", f"SELECT {aggregate}({amount}) FROM {table}"),
        (
            "easy",
            f"What is the {word} of the {thing} {name}?",
            f"SELECT {amount} FROM {table} WHERE {label} = '{name}'",
        ),
        (
            "easy",
            f"Which city is the {owner} {owner_name} in?",
            f"SELECT city FROM {owner}s WHERE name = '{owner_name}'",
        ),
        ("medium", f"How many {table} have the {kind_word} {value}?", f"SELECT COUNT(*) {of_kind}"),
        ("medium", f"Which {table} have the {kind_word} {value}?", f"SELECT {label} {of_kind}"),
        (
            "medium",
            f"How many {table} have a {word} {side} {bound}?",
            f"SELECT COUNT(*) FROM {table} WHERE {amount} {sign} {bound}",
        ),
        (
            "medium",
            f"Which {thing} has the {extreme} {word}?",
            f"SELECT {label} FROM {table} ORDER BY {amount} {order} LIMIT 1",
        ),
        (
            "medium",
            f"What is the {extreme} {word} among {table} with the {kind_word} {value}?",
            f"SELECT {function}({amount}) {of_kind}",
        ),
        (
            "hard",
            f"Which {owner} does the {thing} {name} belong to?",
            f"SELECT b.name {joined} WHERE a.{label} = '{name}'",
        ),
        (
            "hard",
            f"How many {table} belong to the {owner} {owner_name}?",
            f"SELECT COUNT(*) {joined} WHERE b.name = '{owner_name}'",
        ),
        (
            "hard",
            f"What is the {total} {word} of {table} whose {owner} is in {city}?",
            f"SELECT {aggregate}(a.{amount}) {joined} WHERE b.city = '{city}'",
        ),
        (
            "hard",
            f"Which city is the {owner} of the {thing} {name} in?",
            f"SELECT b.city {joined} WHERE a.{label} = '{name}'",
        ),
    )
