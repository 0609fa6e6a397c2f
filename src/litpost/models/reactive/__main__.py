"""Writes an untrained reactive model, with a tokenizer learnt from some rows."""

import sys
from collections.abc import Iterator

from jsonargparse import ArgumentParser
from transformers import PreTrainedConfig

from litpost.data.interactions import texts_in
from litpost.data.layouts import standardised
from litpost.data.sources import Source, row_of
from litpost.errors import RowError, UsageError, printable
from litpost.models.reactive.config import ReactiveConfig
from litpost.models.reactive.new import write_new_model


def main() -> None:
    parser = ArgumentParser(prog="python -m litpost.models.reactive", description=__doc__)
    parser.add_argument("folder", type=str, help="a new folder")
    parser.add_argument("rows", type=str, help="a file of training rows")
    parser.add_argument("--config", action="config", help="these options, as YAML")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_class_arguments(
        ReactiveConfig, skip=set(PreTrainedConfig.__dataclass_fields__), as_group=False
    )
    options = parser.parse_args().as_dict()
    folder, rows, _ = (options.pop(name) for name in ("folder", "rows", "config"))
    try:
        model = write_new_model(folder, list(_texts(Source(rows, "train"))), **options)
    except UsageError as error:
        sys.exit(f"error: {printable(error)}")
    print(f"Wrote {model.num_parameters():,} weights and {model.config.vocab_size:,} tokens to {folder}")


def _texts(source: Source) -> Iterator[str]:
    for place, record in (each for part in source.parts for each in part.records()):
        try:
            yield from texts_in(standardised(row_of(record), {}, has_template=True))
        except RowError as error:
            raise UsageError(f"{place}: {error}.") from None


if __name__ == "__main__":
    main()
