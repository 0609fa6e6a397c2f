"""Tokenises every row before training, and accounts for each one that is not used whole."""

import json
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import xxhash
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from litpost.data.chat import ChatFormat
from litpost.data.layouts import standardised
from litpost.data.readers import Place, Record, kind_of
from litpost.data.rows import Row
from litpost.data.sources import HoldOut, Part, content_of, row_of
from litpost.data.store import Store
from litpost.data.workers import in_parallel
from litpost.errors import RowError, UsageError, require
from litpost.seeding import run_seed

CACHED_FROM_BYTES = 1 << 20
_CHUNK = 256


class Outcome(NamedTuple):
    """Of one row. `problem` is `bad`, `long` (it may have been truncated) or `emptied` by truncation."""

    place: Place
    example: Any = None
    length: int = 0
    problem: str = ""
    reason: str = ""
    content: bytes = b""


@dataclass
class Account:
    """`problems` has, for each kind, how many rows have it and the first of them."""

    total: int = 0
    longest: int = 0
    digest: str = ""
    problems: dict[str, list[Any]] = field(default_factory=dict)

    def kept(self, outcomes: Iterable[Outcome]) -> Iterator[Any]:
        digest = xxhash.xxh3_128()
        for place, example, length, problem, reason, content in outcomes:
            self.total, self.longest = self.total + 1, max(self.longest, length)
            digest.update(content)
            if problem:
                self.problems.setdefault(problem, [0, f"{place}: {reason}"])[0] += 1
            if example is not None:
                yield example
        self.digest = digest.hexdigest()

    def report(self, problem: str, outcome: str) -> str:
        count, first = self.problems[problem]
        return f"{first.removesuffix('.')}. {count} of {self.total} rows {outcome}"


@dataclass(frozen=True)
class Preparation:
    """How one source's rows become examples.

    Attributes:
        chat: None for a policy that reads no tokens.
        key: All that `encode` depends on besides `chat`. Without one, the examples stay in memory.
    """

    part: Part
    hold_out: HoldOut | None
    columns: Mapping[str, str]
    encode: Callable[[Row, Any], Any]
    chat: ChatFormat | None
    max_length: int | None
    bad_rows: str
    long_rows: str
    cache_dir: Path
    key: Any = None

    def run(self) -> tuple[Sequence[Any], str]:
        """The examples, and the digest of the rows' content and order."""
        account = Account()
        examples: Sequence[Any]
        if self.key is None or self.part.size < CACHED_FROM_BYTES:
            examples = list(account.kept(self.outcomes()))
        else:
            examples = Store.kept(
                self._cache_file(), lambda: account.kept(self._pickled()), lambda: asdict(account)
            )
            account = Account(**examples.note)
        self.judge(account, len(examples))
        return examples, account.digest

    def outcomes(self, records: Iterable[Record] | None = None) -> Iterator[Outcome]:
        for place, record in self.part.records() if records is None else records:
            content, is_ours = b"", not (self.hold_out and self.hold_out.is_held_out)
            try:
                row = row_of(record)
                if (
                    is_ours := not self.hold_out
                    or (self.hold_out.rank(row) <= self._highest_rank) == self.hold_out.is_held_out
                ):
                    content = content_of(row)
                    yield self._fitted(place, self._encoded(row))._replace(content=content)
            except RowError as error:
                if is_ours:  # A row that cannot be placed is training's.
                    yield Outcome(place, problem="bad", reason=str(error), content=content)

    @cached_property
    def _highest_rank(self) -> int:
        return self.hold_out.highest_rank(self.part) if self.hold_out else 0

    def _encoded(self, row: Row) -> Any:
        columns = self.columns if self.part.columns is None else self.part.columns
        row = standardised(row, columns, self.chat is None or self.chat.wraps_strings)
        return self.encode(row, self.chat and self.chat.for_row(row))

    def _fitted(self, place: Place, example: Any) -> Outcome:
        if (length := example.length) <= (limit := self.max_length or length):
            return Outcome(place, example, length)
        reason, start = f"it has {length} tokens, over the limit of {limit}", None
        if self.long_rows == "truncate" and (start := example.truncated(limit)) is None:
            return Outcome(
                place, None, length, "emptied", f"its first {limit} tokens hold nothing to train on"
            )
        return Outcome(place, start, length, "long", reason)

    def _pickled(self) -> Iterator[Outcome]:
        def work(records: list[Record]) -> list[Outcome]:
            found = self.outcomes(records)
            return [
                each._replace(example=pickle.dumps(each.example, 5)) if each.example else each
                for each in found
            ]

        rank_zero_info(f"Tokenising {self.part.name}, into {self.cache_dir}")
        records, _ = self.part.records(), self._highest_rank  # Once, and not in each worker.
        for outcomes in in_parallel(work, iter(lambda: list(islice(records, _CHUNK)), [])):
            yield from outcomes

    def _cache_file(self) -> Path:
        code = [path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parent.glob("*.py"))]
        split = self.hold_out and (asdict(self.hold_out), run_seed())
        settings = [self.columns, self.part.columns, self.max_length, self.long_rows == "truncate", split]
        key = [
            self.part.fingerprint(),
            self.chat and self.chat.fingerprint(),
            self.key,
            settings,
            code,
            version("litpost"),
        ]
        return self.cache_dir / f"{xxhash.xxh3_128_hexdigest(json.dumps(key, default=str).encode())}.rows"

    def judge(self, account: Account, kept: int) -> None:
        """Raises if the run must not start, and otherwise warns of what was left out."""
        problems, is_split = account.problems, self.hold_out is not None
        if not account.total and self.hold_out and self.hold_out.is_held_out and not self.hold_out.is_exact:
            return  # Another part may have some.
        require(
            account.total,
            f"validation_fraction leaves no rows of {self.part.name} on one side."
            if is_split
            else f"There are no rows in {self.part.name}.",
        )
        if "bad" in problems and problems["bad"][0] == account.total:
            is_table = any(kind_of(each) in ("csv", "tsv") for each in self.part.files)
            is_table &= any(each in problems["bad"][1] for each in ("it needs", "no column"))
            hint = " A table's first line must be its header, with no title above it." * is_table
            raise UsageError(account.report("bad", f"cannot be used.{hint}"))
        if "bad" in problems and self.bad_rows == "error":
            raise UsageError(account.report("bad", "cannot be used. Fix them, or set bad_rows: skip."))
        if "long" in problems and self.long_rows == "error":
            advice = (
                "Set long_rows: skip or (unless rows are prompts or are scored) truncate, "
                "or raise max_length if the model's context allows."
            )
            raise UsageError(
                account.report("long", f"are too long; the longest has {account.longest}. {advice}")
            )
        if not kept:
            raise UsageError(
                account.report(
                    "emptied" if "emptied" in problems else "long", "are like it, and none is left."
                )
            )
        cut = "were truncated." if self.long_rows == "truncate" else "were skipped as too long."
        for problem, outcome in (
            ("bad", "were skipped as unusable."),
            ("long", cut),
            ("emptied", "were skipped for that."),
        ):
            if problem in problems:
                rank_zero_warn(account.report(problem, outcome))
