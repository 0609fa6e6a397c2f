"""Runs queries in a process of its own, because SQLite can bound memory and time only for a whole process.

A script that needs only the standard library. It reads a JSON request on each line, and writes one answer.
"""

import faulthandler
import json
import signal
import sqlite3
import sys
from contextlib import closing
from typing import Any

MOST_ROWS = 10_000
MOST_VALUE_BYTES = 1_000_000
MOST_RESULT_CHARACTERS = 10_000_000
MOST_HEAP_BYTES = 256 << 20
# The first two reach outside SQLite, and the others would make a run unrepeatable.
_BARRED_FUNCTIONS = ("load_extension", "fts3_tokenizer", "random", "randomblob")
_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)


def answer(uri: str, sql: str, is_trusted: bool) -> dict[str, Any]:
    tables: dict[str, None] = {}

    def authorise(action: int, first: str | None, second: str | None, *_: Any) -> int:
        if action == sqlite3.SQLITE_READ and first:
            tables[first] = None
        is_barred = action == sqlite3.SQLITE_FUNCTION and second in _BARRED_FUNCTIONS
        return sqlite3.SQLITE_OK if action in _READING and not is_barred else sqlite3.SQLITE_DENY

    with closing(sqlite3.connect(uri, uri=True, isolation_level=None)) as connection:
        connection.text_factory = lambda raw: raw.decode(errors="replace")
        # Sorting then counts against the heap, and cannot fill a disk.
        connection.executescript(f"PRAGMA hard_heap_limit={MOST_HEAP_BYTES}; PRAGMA temp_store=MEMORY")
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MOST_VALUE_BYTES)
        if not is_trusted:
            connection.set_authorizer(authorise)
        cursor = connection.execute(sql)
        if cursor.description is None:
            return {"error": "only a SELECT statement is allowed"}
        rows, size = [], 0
        for row in cursor:
            rows.append([f"x'{cell.hex()}'" if isinstance(cell, bytes) else cell for cell in row])
            size += sum(len(str(cell)) + 1 for cell in rows[-1])
            if len(rows) > MOST_ROWS or size > MOST_RESULT_CHARACTERS:
                return {"error": "the result is too large. Add a LIMIT"}
        return {"columns": [each[0] for each in cursor.description], "rows": rows, "tables": list(tables)}


def main() -> None:
    for name in (
        "SIGINT",
        "SIGTERM",
        "SIGUSR1",
    ):  # The run finishes its step. This process ends with its input.
        if hasattr(signal, name):
            signal.signal(signal.Signals[name], signal.SIG_IGN)
    for line in sys.stdin:
        uri, sql, is_trusted, seconds = json.loads(line)
        faulthandler.dump_traceback_later(seconds, exit=True)
        try:
            result = answer(uri, sql, is_trusted)
        except MemoryError:
            result = {"error": "the query needs too much memory"}
        except (sqlite3.Error, ValueError) as error:
            is_denied = str(error) in ("not authorized", "authorization denied")
            result = {"error": "only a SELECT statement is allowed" if is_denied else str(error)}
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
