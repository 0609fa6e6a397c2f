"""The data module."""

import copy
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Generic, Literal, Protocol, TypeVar, runtime_checkable

import xxhash
from lightning.pytorch import LightningDataModule

from litpost.data.chat import ChatFormat
from litpost.data.examples import Example
from litpost.data.mixture import Mixture
from litpost.data.preparation import Preparation
from litpost.data.rows import Row
from litpost.data.sources import HoldOut, Rows, Source, check_columns
from litpost.data.store import default_folder
from litpost.errors import UsageError, require, require_choice, require_count
from litpost.seeding import Purpose, derive_seed, generator

ExampleT = TypeVar("ExampleT")


@runtime_checkable
class RowEncoder(Protocol):
    """What the data module asks of the algorithm."""

    chat: ChatFormat

    def encode(self, row: Row, chat: ChatFormat) -> Any: ...

    def max_row_length(self) -> int | None: ...

    def encoding_key(self) -> Any: ...


@runtime_checkable
class RowKeeper(Protocol):
    """An algorithm that chooses each step's rows itself. Its batches only count the steps."""

    def prepare_rows(self, data: "ChatData", splits: list[str]) -> dict[str, int]:
        """The number of steps in each split."""


class Batch(Generic[ExampleT]):
    """The rows of one step. Every rank holds all of them; planning decides who computes which.

    Not a collection or a dataclass, so that Lightning does not walk it in search of tensors.
    """

    def __init__(self, examples: list[ExampleT], index: int, population: Sequence[ExampleT]) -> None:
        self.examples = examples
        self.index = index
        self._population = population

    def redrawn(self, round_: int) -> "Batch[ExampleT]":
        """As many rows again, at random from all the data. No later batch changes."""
        rng = generator(derive_seed(Purpose.RESAMPLING, self.index, round_))
        rows = rng.choice(len(self._population), len(self.examples), replace=False)
        return Batch([self._population[row] for row in rows], self.index, self._population)


class Batches:
    """An epoch of batches, each a function of the seed and its index.

    Not a `DataLoader`, so that Lightning adds no sampler that would repeat rows to even out the ranks.
    """

    def __init__(
        self, examples: Sequence[Any], size: int, shuffle: bool = False, step: Callable[[], int] | None = None
    ) -> None:
        self.examples = examples
        self.size = size
        self.shuffle = shuffle
        self.step = step
        self._epoch = -1
        self._order: Any = range(len(examples))

    def __len__(self) -> int:
        return math.ceil(len(self.examples) / self.size)

    def __iter__(self) -> Iterator[Batch]:
        for index in range(len(self)):
            yield self.batch(index if self.step is None else self.step())

    def batch(self, index: int) -> Batch:
        epoch, offset = divmod(index, len(self))
        if self.shuffle and epoch != self._epoch:
            rng = generator(derive_seed(Purpose.ROW_ORDER, epoch))
            self._epoch, self._order = epoch, rng.permutation(len(self.examples))
        rows = self._order[offset * self.size : (offset + 1) * self.size]
        return Batch([self.examples[row] for row in rows], index, self.examples)

    # The trainer's step is the only position there is. These tell Lightning that resuming is safe.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class _Counting(Batches):
    def __init__(self, steps: int) -> None:
        super().__init__([], 1)
        self.steps = steps

    def __len__(self) -> int:
        return self.steps


class ChatData(LightningDataModule):
    """Rows of conversations, preferences, prompts or text, tokenised for whichever algorithm trains on them.

    Args:
        train: A file, folder, pattern or Hub name; a `path` with `subset`, `split`, `revision`, `weight` or
            `columns`; a list of those; a list of rows; or a `datasets.Dataset`.
        validation: The same, for validation.
        columns: Our name for a column to yours, as in `{prompt: question}`.
        batch_size: Rows in one step, across all ranks.
        max_length: The most tokens in a row (in a prompt, for algorithms that sample). Defaults to
            what the model's context allows.
        shuffle: Shuffle the training rows anew in each epoch.
        chat_template_kwargs: Passed to the chat template, as in `{enable_thinking: false}`.
        raw_prompts: Use string prompts as they are, not as a user turn.
        bad_rows: What to do with a row that cannot be used.
        long_rows: What to do with a row over `max_length`. Truncation keeps its start.
        validation_batch_size: Rows validated together, across all ranks. It changes no result.
        validation_fraction: Hold this share of `train` out for validation, chosen by the seed.
        split_by: Keep rows with the same value in this column on one side of that split.
        cache_dir: For large data's tokens. Defaults to `LITPOST_CACHE`, or else `~/.cache/litpost`.
    """

    def __init__(
        self,
        train: Rows | None = None,
        validation: Rows | None = None,
        columns: Mapping[str, str] | None = None,
        batch_size: int = 8,
        max_length: int | None = None,
        shuffle: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        raw_prompts: bool = False,
        bad_rows: Literal["error", "skip"] = "error",
        long_rows: Literal["error", "skip", "truncate"] = "error",
        validation_batch_size: int = 64,
        validation_fraction: float | None = None,
        split_by: str | None = None,
        cache_dir: str | PathLike | None = None,
    ) -> None:
        super().__init__()
        require(train is not None or validation is not None, "No data: set data.train or data.validation.")
        require_count("batch_size", batch_size)
        require_count("validation_batch_size", validation_batch_size)
        if max_length is not None:
            require_count("max_length", max_length)
        require_choice("bad_rows", bad_rows, ("error", "skip"))
        require_choice("long_rows", long_rows, ("error", "skip", "truncate"))
        given = {"train": train, "validation": validation}
        self.sources = {split: Source(rows, split) for split, rows in given.items() if rows is not None}
        require(validation_fraction is not None or split_by is None, "split_by needs a validation_fraction.")
        if validation_fraction is not None:
            require(
                0 < validation_fraction < 1,
                f"validation_fraction must be between 0 and 1; got {validation_fraction}.",
            )
            require(validation is None, "validation_fraction cannot apply with data.validation.")
            self.sources["validation"] = copy.copy(self.sources["train"])
            for split, source in self.sources.items():
                source.hold_out = HoldOut(
                    validation_fraction, split_by, split == "validation", len(source.parts) == 1
                )
        self.cache_dir = Path(cache_dir or default_folder()).expanduser()
        self.run_preparation: Callable[[Preparation], tuple[Sequence[Any], str]] = Preparation.run
        check_columns(columns)
        self.columns = dict(columns or {})
        self.batch_size = batch_size
        self.max_length = max_length
        self.shuffle = shuffle
        self.chat_template_kwargs = dict(chat_template_kwargs or {})
        self.raw_prompts = raw_prompts
        self.bad_rows = bad_rows
        self.long_rows = long_rows
        self.validation_batch_size = validation_batch_size
        self.examples: dict[str, Sequence[Example]] = {}
        self.digests: dict[str, str] = {}
        self._steps: dict[str, int] = {}

    def settings(self) -> dict[str, Any]:
        """Those that decide what is trained on. `digests` stands for the rows."""
        names = ("columns", "batch_size", "max_length", "shuffle", "chat_template_kwargs", "raw_prompts")
        return {name: getattr(self, name) for name in (*names, "bad_rows", "long_rows")}

    def chat_format(self, base: ChatFormat) -> ChatFormat:
        """The model's format, with this data's settings."""
        for name in self.chat_template_kwargs:
            require(
                re.search(rf"\b{re.escape(name)}\b", str(base.tokenizer.chat_template or "")),
                f"chat_template_kwargs cannot apply: the chat template makes no use of {name!r}.",
            )
        return replace(base, template_kwargs=self.chat_template_kwargs, raw_prompts=self.raw_prompts)

    def setup(self, stage: str) -> None:
        needed = "train" if stage == "fit" else "validation"
        require(needed in self.sources, f"There is no {needed} data: set data.{needed}.")
        module = self.trainer.lightning_module if self.trainer else None
        if not isinstance(module, RowEncoder):
            raise UsageError("ChatData needs a litpost module: trainer.fit(module, datamodule=data).")
        self.prepare_for(module, [split for split in self.sources if split in (needed, "validation")])

    def prepare_for(self, module: RowEncoder, splits: list[str]) -> None:
        self.examples, self.digests, self._steps = {}, {}, {}
        if isinstance(module, RowKeeper):
            self._steps = module.prepare_rows(self, splits)
            return
        chat, room, key = self.chat_format(module.chat), module.max_row_length(), module.encoding_key()
        for split in splits:
            self.examples[split] = self.prepared(
                split, self.jobs(self.sources[split], module.encode, chat, room, key)
            )

    def jobs(
        self,
        source: Source,
        encode: Callable[[Row, Any], Any],
        chat: ChatFormat | None,
        room: int | None,
        key: Any = None,
    ) -> list[Preparation]:
        """One for each part of the source. `room` is the longest row that the model takes."""
        limit = min(filter(None, (self.max_length, room)), default=None)
        settings = (self.columns, encode, chat, limit, self.bad_rows, self.long_rows, self.cache_dir, key)
        return [Preparation(part, source.hold_out, *settings) for part in source.parts]

    def prepared(self, name: str | None, jobs: list[Preparation]) -> Sequence[Any]:
        """A resume compares the rows under `name`."""
        parts, digests = zip(*map(self.run_preparation, jobs), strict=True)
        is_held_out = jobs[0].hold_out and jobs[0].hold_out.is_held_out
        weights: Any = [job.part.weight for job in jobs] if jobs[0].part.weight and not is_held_out else None
        own = [(job.part.weight, job.part.columns) for job in jobs]
        if name:
            is_plain = own == [(None, None)]
            self.digests[name] = (
                digests[0] if is_plain else xxhash.xxh3_128_hexdigest(repr((digests, own)).encode())
            )
        parts = tuple(filter(len, parts))
        require(parts, "validation_fraction leaves no rows for validation.")
        return parts[0] if len(parts) == 1 else Mixture(parts, weights)

    def train_dataloader(self) -> Batches:
        trainer = self.trainer
        assert trainer is not None
        if self._steps:
            return _Counting(self._steps["train"])
        return Batches(self.examples["train"], self.batch_size, self.shuffle, lambda: trainer.global_step)

    def val_dataloader(self) -> Batches:
        # Having no validation data is no mistake, and an empty source has been refused already.
        warnings.filterwarnings("ignore", f"Total length of `{Batches.__name__}` across ranks is zero")
        if "validation" in self._steps:
            return _Counting(self._steps["validation"])
        return Batches(self.examples.get("validation", []), self.validation_batch_size)
