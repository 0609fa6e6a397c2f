"""Results as JSON Lines and as Markdown."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median

RESULTS = Path(__file__).with_name("results.jsonl")


def save(results: list[dict], path: Path | None) -> None:
    if path:
        with path.open("a") as file:
            file.writelines(f"{json.dumps(each)}\n" for each in results)


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["|" + "".join(f" {cell} |" if cell else " |" for cell in row) for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def rate(result: dict | None) -> str:
    """The median step, and the range."""
    if result is None:
        return ""
    rates = result["rates"]
    return f"{median(rates):.0f}" + (f" ({min(rates):.0f}-{max(rates):.0f})" if len(rates) > 1 else "")


def ratio(ours: dict, theirs: dict | None, figure: str = "rates") -> str:
    return f"{median(ours[figure]) / median(theirs[figure]):.2f}x" if theirs and theirs[figure] else ""


def share(result: dict) -> str:
    return f"{result['of_the_limit']:.0%}" if result["of_the_limit"] else ""


def every_contender(results: list[dict]) -> str:
    """Each task's first contender is compared with its others."""
    header = ["Task", "Contender", "Tokens/s", "The first is", "In the update", "Of the limit", "Peak GB"]
    firsts, rows = {}, []
    for each in results:
        first = firsts.setdefault(each["task"], each)
        ratios = [ratio(first, None if each is first else each, name) for name in ("rates", "update_rates")]
        sizes = [f"{each[name]:.1f}" for name in ("peak_gb", "start_up_seconds")]
        rows.append([each["task"], each["contender"], rate(each), *ratios, share(each), *sizes])
    return markdown([*header, "Start-up s"], rows)
