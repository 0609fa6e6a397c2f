"""Read-only queries, on a few worker processes that all episodes share."""

import atexit
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from queue import LifoQueue
from typing import Any

from litpost.environments.sql import worker

_WORKERS = 8
Cell = str | int | float | None


class QueryError(Exception):
    """The query was refused or failed. The agent is told why."""


@dataclass(frozen=True)
class Result:
    """`tables` are those that the query read."""

    columns: list[str]
    rows: list[list[Cell]]
    tables: list[str]


@dataclass(frozen=True)
class Database:
    path: Path
    seconds: float

    def query(self, sql: str) -> Result:
        return self._ask(sql, is_trusted=False)

    def remembered(self, sql: str, is_trusted: bool = False) -> Result:
        """For queries whose result cannot change. It must not be edited."""
        return _remembered(self, sql, is_trusted, self.path.stat().st_mtime_ns)

    def tables(self) -> list[str]:
        sql = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'"
        return [str(name) for [name] in self.remembered(sql).rows]

    def columns(self, table: str) -> list[tuple[str, str]]:
        """Names and types."""
        rows = self.remembered(f"PRAGMA table_info({quoted(table)})", is_trusted=True).rows
        return [(str(row[1]), str(row[2])) for row in rows]

    def _ask(self, sql: str, is_trusted: bool) -> Result:
        request = json.dumps([f"{self.path.as_uri()}?mode=ro", sql, is_trusted, self.seconds])
        pool, line = _pool(os.getpid()), ""
        process = pool.get()
        try:
            process = process if process and process.poll() is None else _start_worker()
            started = time.monotonic()
            print(request, file=process.stdin, flush=True)
            line = process.stdout.readline()
        finally:
            if process and not line:
                with process:
                    process.kill()
            pool.put(process)
        if not line and time.monotonic() - started >= self.seconds:
            raise QueryError(f"the query took more than {self.seconds:g} seconds")
        if not line:
            raise RuntimeError(f"The process that runs SQL ended with status {process.returncode}.")
        if "error" in (answer := json.loads(line)):
            raise QueryError(answer["error"])
        return Result(**answer)


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


@lru_cache(maxsize=4096)
def _remembered(database: Database, sql: str, is_trusted: bool, version: int) -> Result:
    return database._ask(sql, is_trusted)


@cache
def _pool(process_id: int) -> LifoQueue[Any]:
    """A worker starts when it is first needed."""
    pool: LifoQueue[Any] = LifoQueue()
    for _ in range(_WORKERS):
        pool.put(None)
    atexit.register(_stop_workers, pool)
    return pool


def _stop_workers(pool: LifoQueue[Any]) -> None:
    for process in filter(None, pool.queue):
        with process:
            process.kill()


def _start_worker() -> Any:
    pipe = subprocess.PIPE
    command = [sys.executable, "-I", "-S", worker.__file__]
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
