"""The data module."""

import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Generic, Literal, Protocol, TypeVar, runtime_checkable

from lightning.pytorch import LightningDataModule

from litpost.data.chat import ChatFormat
from litpost.data.examples import Example
from litpost.data.preparation import prepare
from litpost.data.rows import Row
from litpost.data.sources import RowDigest, Rows, Source, renamed
from litpost.errors import UsageError, require, require_choice, require_count
from litpost.seeding import Purpose, derive_seed, generator

ExampleT = TypeVar("ExampleT")


@runtime_checkable
class RowEncoder(Protocol):
    """What the data module asks of the algorithm."""

    chat: ChatFormat

    def encode(self, row: Row, chat: ChatFormat) -> Any: ...

    def max_row_length(self) -> int | None: ...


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
        self, examples: list[Any], size: int, shuffle: bool = False, step: Callable[[], int] | None = None
    ) -> None:
        self.examples = examples
        self.size = size
        self.shuffle = shuffle
        self.step = step
        self._epoch, self._order = -1, list(range(len(examples)))

    def __len__(self) -> int:
        return math.ceil(len(self.examples) / self.size)

    def __iter__(self) -> Iterator[Batch]:
        for index in range(len(self)):
            yield self.batch(index if self.step is None else self.step())

    def batch(self, index: int) -> Batch:
        epoch, offset = divmod(index, len(self))
        if self.shuffle and epoch != self._epoch:
            rng = generator(derive_seed(Purpose.ROW_ORDER, epoch))
            self._epoch, self._order = epoch, rng.permutation(len(self.examples)).tolist()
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
        train: A JSON Lines or JSON file, a list of rows or a `datasets.Dataset`.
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
        self.columns = dict(columns or {})
        self.batch_size = batch_size
        self.max_length = max_length
        self.shuffle = shuffle
        self.chat_template_kwargs = dict(chat_template_kwargs or {})
        self.raw_prompts = raw_prompts
        self.bad_rows = bad_rows
        self.long_rows = long_rows
        self.validation_batch_size = validation_batch_size
        self.examples: dict[str, list[Example]] = {}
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
        chat = self.chat_format(module.chat)
        splits = [split for split in self.sources if split in (needed, "validation")]
        self.examples, self.digests, self._steps = {}, {}, {}
        if isinstance(module, RowKeeper):
            self._steps = module.prepare_rows(self, splits)
        else:
            encode, room = partial(module.encode, chat=chat), module.max_row_length()
            self.examples = {split: self.prepared(split, encode, room) for split in splits}

    def prepared(
        self,
        split: str,
        encode: Callable[[Row], ExampleT],
        room: int | None,
        source: Source | None = None,
        name: str | None = None,
    ) -> list[ExampleT]:
        """`room` is the longest row that the model takes. A resume compares the rows under `name`."""
        digest, limit = RowDigest(), min(filter(None, (self.max_length, room)), default=None)

        def noted(row: Row) -> Any:
            digest.add(row)
            return encode(renamed(row, self.columns))

        examples: Any = prepare(source or self.sources[split], noted, limit, self.bad_rows, self.long_rows)
        self.digests[name or split] = str(digest)
        return examples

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
