"""`litpost evaluate`."""

import inspect
import math
import sys
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentParser
from lightning.pytorch import seed_everything
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from litpost.cli.config_files import check_config_files
from litpost.cli.messages import explained, refuse_unknown
from litpost.cli.training import plain_errors
from litpost.data import ChatData
from litpost.errors import printable, require
from litpost.evaluation import Evaluator
from litpost.rollout.records import json_lines
from litpost.rollout.scoring import Evaluation

# A training config's temperature is for exploring. Evaluation is greedy, as validation is, unless told.
_SHARED_WITH_TRAINING = set(inspect.signature(Evaluator).parameters) - {"temperature", "samples", "data"}
_PRECISIONS = {"": None, "32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}


def run(arguments: list[str]) -> None:
    sys.path.append(str(Path.cwd()))
    parser = _parser()
    with plain_errors():
        given = {str(path): _as_ours(path) for path in check_config_files(arguments)}
        options = parser.parse_args([_inline(each, given) for each in arguments[1:]])
        models, output = options.pop("models"), options.pop("output")
        require(len(set(models)) == len(models), "A model is named twice.")
        require(output is None or not Path(output).exists(), f"{output} exists already.")
        require(output is None or Path(output).parent.is_dir(), f"The folder of {output} does not exist.")
        seed_everything(options.pop("seed_everything"), verbose=False)
        with explained():
            settings = parser.instantiate_classes(options)
        evaluator = Evaluator(**{name: settings[name] for name in inspect.signature(Evaluator).parameters})
        results = {}
        for model in models:
            results[model] = evaluator(model, on_progress=lambda done, total: _say(model, done, total))  # noqa: B023
            if output:
                with Path(output).open("a", encoding="utf-8") as file:
                    file.writelines(json_lines(results[model].trajectories, model=model))
    console = Console()
    Console(width=max(console.width, 40 + sum(len(name) + 3 for name in results))).print(_table(results))


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="litpost evaluate",
        description="Score models and baseline policies side by side, with graders or an environment.",
        exit_on_error=False,
    )
    parser.add_argument(
        "models",
        nargs="+",
        type=str,
        metavar="MODEL",
        help="a Hub name, a folder, or a baseline such as random",
    )
    parser.add_argument("-c", "--config", action="config", help="these options, or a config of litpost fit")
    parser.add_argument("--output", type=str | None, help="a new JSON Lines file for every episode")
    parser.add_argument("--seed_everything", type=int, default=0)
    parser.add_class_arguments(Evaluator, skip={"data"}, as_group=False)
    parser.add_class_arguments(ChatData, "data")
    return parser


def _as_ours(path: Path) -> dict[str, Any]:
    """From a config of `fit`, the options that apply here."""
    config = yaml.safe_load(path.read_text(encoding="utf-8-sig"))
    if not isinstance(model := config.pop("model", None), dict):
        return config
    given = model.get("init_args") or {}
    if (
        not model.get("class_path", "").removeprefix("litpost.").count(".")
    ):  # One of ours, whose options are known.
        refuse_unknown(given)
    precision = str((config.pop("trainer", None) or {}).get("precision") or "")
    options = {name: value for name, value in given.items() if name in _SHARED_WITH_TRAINING}
    config.pop("ckpt_path", None)
    return options | {"precision": _PRECISIONS.get(precision, precision)} | config


def _inline(argument: str, configs: dict[str, Any]) -> str:
    flag, equals, name = argument.rpartition("=")
    is_config = str(Path(name)) in configs and flag in ("", "--config")
    return f"{flag}{equals}\n{yaml.safe_dump(configs[str(Path(name))])}" if is_config else argument


def _say(model: str, done: int, total: int) -> None:
    print(f"{printable(model)}: {done} of {total} rows", file=sys.stderr, flush=True)


def _table(results: dict[str, Evaluation]) -> Table:
    table = Table("", box=box.MARKDOWN)
    for name in results:
        table.add_column(Text(printable(name)), justify="right")
    for metric in dict.fromkeys(name for each in results.values() for name in each.metrics):
        values = [each.metrics.get(metric, math.nan) for each in results.values()]
        if any(values) or not metric.startswith(("unscored", "failed/")):
            table.add_row(
                Text(printable(metric)),
                *("" if math.isnan(each) else f"{round(each, 3):g}" for each in values),
            )
    return table
