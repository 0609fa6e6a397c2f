"""`litpost report`."""

import argparse
from pathlib import Path


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="litpost report", description="Write one HTML page about some runs."
    )
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run folder")
    parser.add_argument(
        "-o", "--output", type=Path, help="default: report.html, in the run's folder if there is one run"
    )
    options = parser.parse_args(arguments[1:])
    from litpost.report import write_report

    print(f"The report is in {write_report(*options.runs, output=options.output)}")
