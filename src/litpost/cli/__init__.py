"""The `litpost` command. Nothing heavy is imported until a command needs it."""

import argparse
import sys
import warnings
from importlib import import_module

from litpost.cluster import signals
from litpost.errors import UsageError, printable

# Each command's module, and what it does.
COMMANDS = {
    "fit": ("training", "train a model and export it, or continue a run"),
    "validate": ("training", "score a model on the validation data"),
    "inspect": ("inspect", "show a config's rows as the model will read them"),
    "evaluate": ("evaluate", "compare models and baselines, with graders or an environment"),
    "report": ("report", "write one HTML page about some runs"),
    "submit": ("submit", "queue a fit on a Slurm cluster"),
    "export": ("export", "write a run or a checkpoint as a Transformers model"),
}


def main() -> None:
    if sys.argv[1:2] == ["fit"]:
        signals.listen(signals.REQUEUE)  # It would kill a job that is still importing or loading.
    from importlib.metadata import version

    parser = argparse.ArgumentParser(
        prog="litpost",
        description="Post-training for language models.",
        epilog="For example: litpost fit --config configs/sft.yaml",
    )
    parser.add_argument("--version", action="version", version=version("litpost"))
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND", dest="command")
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    home, _ = COMMANDS[parser.parse_args(sys.argv[1:2]).command]
    warnings.formatwarning = lambda message, *_, **__: f"litpost: warning: {printable(message)}\n"
    try:
        import_module(f"litpost.cli.{home}").run(sys.argv[1:])
    except UsageError as error:
        sys.exit(f"litpost: error: {printable(error)}")
    except KeyboardInterrupt:
        sys.exit(130)
