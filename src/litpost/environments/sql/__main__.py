"""Writes databases, questions about them, and the oracle's transcripts for SFT."""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from litpost.data import Row
from litpost.environments.sql.environment import SQLEnvironment
from litpost.environments.sql.generator import DIFFICULTIES, generate


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m litpost.environments.sql",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("folder", type=Path, help="a new folder")
    parser.add_argument("--train", type=int, default=2000, help="questions to train on")
    parser.add_argument("--validation", type=int, default=200, help="questions about other databases")
    parser.add_argument("--demonstrations", type=int, default=192, help="transcripts, about yet others")
    parser.add_argument("--difficulties", nargs="+", choices=DIFFICULTIES, default=DIFFICULTIES)
    parser.add_argument("--budget", type=int, default=5, help="the environment's, which transcripts show")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.folder.exists():
        parser.error(f"{options.folder} exists already")
    databases = options.folder / "database"
    databases.mkdir(parents=True)
    for split in ("train", "validation", "demonstrations"):
        rows: Iterable[Any] = generate(
            databases, split, getattr(options, split), options.seed, options.difficulties
        )
        if split == "demonstrations":
            rows = [_transcript(SQLEnvironment(databases, options.budget), row) for row in rows]
        lines = "".join(json.dumps(row) + "\n" for row in rows)
        (options.folder / f"{split}.jsonl").write_text(lines, encoding="utf-8")
    print(f"Wrote train.jsonl, validation.jsonl, demonstrations.jsonl and database/ in {options.folder}")


def _transcript(environment: SQLEnvironment, row: Row) -> Row:
    messages = environment.reset(row)
    while True:
        messages.append({"role": "assistant", "content": environment.act("oracle")})
        if (observation := environment.step(messages[-1]).observation) is None:
            return {"messages": messages}
        messages.append({"role": "user", "content": observation})


if __name__ == "__main__":
    main()
