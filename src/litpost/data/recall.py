"""Writes a recall task: an opening states some facts, and each follow-up asks for one."""

import argparse
import json
import random
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

VALUES = {
    "colour": [
        "red",
        "blue",
        "green",
        "pink",
        "black",
        "white",
        "grey",
        "brown",
        "gold",
        "teal",
        "lime",
        "navy",
        "plum",
        "rose",
        "tan",
        "violet",
    ],
    "animal": [
        "cat",
        "dog",
        "fox",
        "owl",
        "bear",
        "wolf",
        "deer",
        "goat",
        "hare",
        "lion",
        "mole",
        "seal",
        "swan",
        "toad",
        "wasp",
        "yak",
    ],
    "city": [
        "Rome",
        "Oslo",
        "Lima",
        "Paris",
        "Cairo",
        "Tokyo",
        "Delhi",
        "Quito",
        "Sofia",
        "Riga",
        "Bern",
        "Doha",
        "Kyiv",
        "Baku",
        "Accra",
        "Seoul",
    ],
    "food": [
        "rice",
        "soup",
        "bread",
        "cake",
        "corn",
        "eggs",
        "figs",
        "fish",
        "ham",
        "jam",
        "kale",
        "milk",
        "nuts",
        "oats",
        "peas",
        "pie",
    ],
}
_CHATTER = ("how are you", "nice weather today", "tell me more", "that is all", "thank you", "are you there")


def generate(split: str, seed: int, hard: bool = False) -> Iterator[dict[str, Any]]:
    """A tenth of the openings' facts are for validation. `recall` holds the answer of each question.

    The hard task gives all attributes the same values, overwrites one fact, and has a turn of chatter.
    """
    rng = random.Random(f"{split} {seed}")
    values = dict.fromkeys(VALUES, VALUES["colour"]) if hard else VALUES
    while True:
        facts = {name: rng.choice(choices) for name, choices in values.items()}
        opening = " ".join(f"{name} {value}" for name, value in facts.items())
        if (zlib.crc32(opening.encode()) % 10 == 0) != (split == "validation"):
            continue
        statements = []
        if hard:
            changed = rng.choice(list(facts))
            facts[changed] = rng.choice([each for each in values[changed] if each != facts[changed]])
            statements = rng.sample([f"now {changed} {facts[changed]}", rng.choice(_CHATTER)], 2)
        turns: list[dict[str, Any]] = [{"query": each, "answer": "ok", "recall": None} for each in statements]
        for name in rng.sample(list(facts), 3):
            turns.append({"query": f"which {name}", "answer": facts[name], "recall": facts[name]})
        yield {"query": opening, "answer": "ok", "interactions": turns}


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m litpost.data.recall",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("folder", type=Path, help="a new folder")
    parser.add_argument("--train", type=int, default=9600, help="conversations to train on")
    parser.add_argument("--validation", type=int, default=512, help="conversations with other facts")
    parser.add_argument("--hard", action="store_true", help="shared values, an overwritten fact and chatter")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.folder.exists():
        parser.error(f"{options.folder} exists already")
    options.folder.mkdir(parents=True)
    for split in ("train", "validation"):
        rows = islice(generate(split, options.seed, options.hard), getattr(options, split))
        (options.folder / f"{split}.jsonl").write_text(
            "".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8"
        )
    print(f"Wrote train.jsonl and validation.jsonl in {options.folder}")


if __name__ == "__main__":
    main()
