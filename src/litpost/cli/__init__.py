"""The `litpost` command. Nothing heavy is imported until a command needs it."""

import argparse
import sys
from importlib.metadata import version

from litpost.errors import UsageError

COMMANDS = {
    "fit": "train a model and export it",
    "validate": "score a model on the validation data",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="litpost",
        description="Post-training for language models.",
        epilog="For example: litpost fit --config configs/sft.yaml",
    )
    parser.add_argument("--version", action="version", version=version("litpost"))
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    parser.parse_args(sys.argv[1:2])

    from litpost.cli.training import run

    try:
        run()
    except UsageError as error:
        # Messages quote users' files and models' text, which must not steer the terminal.
        message = "".join(
            each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in str(error)
        )
        sys.exit(f"litpost: error: {message}")
