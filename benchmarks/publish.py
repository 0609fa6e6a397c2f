"""Writes `results.jsonl` into the README and docs/performance.md, and draws the chart."""

import json
import re
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from benchmarks.tables import RESULTS, markdown, rate, ratio, share

ROOT = Path(__file__).parents[1]
PAGES = (ROOT / "README.md", ROOT / "docs/performance.md")
COMPARED = ("litpost", "trl", "plain")
# Each task's name, and its goals against TRL and against the plain loop.
TASKS = {
    "sft": ("SFT", 3, 2),
    "dpo": ("DPO", 5, 2),
    "kto": ("KTO", 3, 2),
    "reward": ("Reward model", 2.5, 2),
    "grpo": ("GRPO", 4, 3),
    "gspo": ("GSPO", 4, 3),
    "ppo": ("PPO", None, 3),
    "env_grpo": ("EnvGRPO", None, 4),
    "sampling": ("Sampling alone", None, 4),
    "episodes": ("Episodes alone", None, 3),
}

# By name of the settings, by task, by contender.
Results = dict[str, dict[str, dict[str, dict]]]


def read() -> tuple[Results, dict[bool, dict[str, float]]]:
    results: Results = {}
    chores = {}
    for each in map(json.loads, RESULTS.read_text().splitlines()):
        if each["name"] == "chores":
            chores[each["lora"]] = each["seconds"]
        else:
            results.setdefault(each["name"], {}).setdefault(each["task"], {})[each["contender"]] = each
    return results, chores


def against(found: dict[str, dict], other: str, goal: float | None) -> str:
    text = ratio(found["litpost"], found.get(other))
    return text and f"{text} ({goal}{'' if float(text[:-1]) >= (goal or 0) else ', missed'})"


def each_one(found: dict[str, dict], figure: str) -> str:
    return ", ".join(f"{found[each][figure]:.1f}" if each in found else "-" for each in COMPARED)


def main_tables(main: dict[str, dict[str, dict]]) -> dict[str, str]:
    speed, costs = [], []
    for task, (name, trl_goal, plain_goal) in TASKS.items():
        found = main[task]
        ratios = against(found, "trl", trl_goal), against(found, "plain", plain_goal)
        speed.append([name, *(rate(found.get(each)) for each in COMPARED), *ratios, share(found["litpost"])])
        figures = ("peak_gb", "start_up_seconds", "first_step_seconds")
        costs.append([name, *(each_one(found, figure) for figure in figures)])
    training = list(TASKS)[:8]
    headline = [
        [label, *(ratio(main[task]["litpost"], main[task].get(other)) or "-" for task in training)]
        for label, other in (("Tuned TRL", "trl"), ("A plain Transformers loop", "plain"))
    ]
    header = [
        "Task",
        "litpost",
        "Tuned TRL",
        "Plain loop",
        "Against TRL (goal)",
        "Against plain (goal)",
        "Of the limit",
    ]
    return {
        "headline": markdown(["Against", *(TASKS[task][0] for task in training)], headline),
        "speed": markdown(header, speed),
        "costs": markdown(
            ["Task", "Peak GB", "Seconds until training starts", "Until the first step ends"], costs
        ),
    }


def other_work(results: Results) -> str:
    rows = []
    for name in ("SmolLM2-360M", "distilgpt2", "OpenAssistant", "long prompts"):
        for task, found in results[name].items():
            ours, plain = found["litpost"], found["plain"]
            ratios = ratio(ours, plain), ratio(ours, plain, "update_rates")
            peaks = f"{ours['peak_gb']:.1f}, {plain['peak_gb']:.1f}"
            rows.append([f"{TASKS[task][0]}, {name}", rate(ours), rate(plain), *ratios, peaks])
    return markdown(
        ["Work", "litpost", "Plain loop", "Against plain", "In the update alone", "Peak GB"], rows
    )


def in_fp32(results: Results) -> str:
    rows = []
    for task, contenders in results["fp32"].items():
        found = {name.removesuffix("_with_our_allocator"): each for name, each in contenders.items()}
        ours = found["litpost"]
        ratios = (ratio(ours, found.get(other)) for other in ("trl", "plain"))
        rows.append([TASKS[task][0], rate(ours), *ratios, share(ours), each_one(found, "peak_gb")])
    return markdown(["Task", "litpost", "Against TRL", "Against plain", "Of the limit", "Peak GB"], rows)


def ranks_in_fp32(results: Results) -> str:
    tasks = results["fp32 ranks"]
    gains = [ratio(found["two_ranks"], found["one_thread"]) for found in tasks.values()]
    return markdown([TASKS[task][0] for task in tasks], [gains])


def interfaces(results: Results) -> str:
    rows = []
    for task, lora in results["LoRA"].items():
        rates = [
            rate(each[way]) for each in (results["full"][task], lora) for way in ("litpost", "litpost_cli")
        ]
        rows.append([TASKS[task][0], *rates, ratio(lora["litpost"], lora["plain"])])
    ways = [f"{weights}, `{way}`" for weights in ("Full", "LoRA") for way in ("Trainer.fit", "litpost fit")]
    return markdown(["Task", *ways, "LoRA against plain LoRA"], rows)


def scaling(results: Results) -> str:
    sft, large = results["main"]["sft"], results["ten times"]["sft"]["litpost"]
    rows = [
        [
            f"{TASKS[task][0]} on two ranks against one, with a thread each",
            ratio(found["two_ranks"], found["one_thread"]),
            "1.7x",
        ]
        for task, found in results["ranks"].items()
    ]
    rows += [
        ["SFT's rate with ten times the batch", ratio(large, sft["litpost"]), "1x"],
        ["Its peak memory", f"{large['peak_gb'] / sft['litpost']['peak_gb']:.2f}x", "Under 1.2x"],
        [
            "SFT's peak memory against TRL's",
            f"{sft['litpost']['peak_gb'] / sft['trl']['peak_gb']:.2f}x",
            "Under 0.75x",
        ],
        [
            "SFT against a plain loop with our allocator settings",
            ratio(sft["litpost"], sft["plain_with_our_allocator"]),
            "",
        ],
        ["SFT with `compile_layers` against without", ratio(sft["compiled"], sft["litpost"]), ""],
    ]
    return markdown(["What", "Measured", "Goal"], rows)


def tables() -> dict[str, str]:
    results, chores = read()
    waits = [[name, f"{each:.2f}", f"{chores[True][name]:.2f}"] for name, each in chores[False].items()]
    return main_tables(results["main"]) | {
        "other work": other_work(results),
        "fp32": in_fp32(results),
        "fp32 ranks": ranks_in_fp32(results),
        "interfaces": interfaces(results),
        "scaling": scaling(results),
        "chores": markdown(["Seconds to", "Full", "LoRA"], waits),
    }


def rewritten(page: Path) -> str:
    found = tables()
    return re.sub(
        r"(<!-- results: ([\w ]+) -->\n).*?(<!-- end -->)",
        lambda block: f"{block[1]}{found[block[2]]}\n{block[3]}",
        page.read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )


def chart(main: dict[str, dict[str, dict]]) -> Figure:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    sides = ("trl", "Against tuned TRL", "#2a6fb0"), ("plain", "Against a plain Transformers loop", "#d9822b")
    for side, (axes, (other, title, colour)) in enumerate(
        zip(figure.subplots(1, 2, sharex=True, sharey=True), sides, strict=True)
    ):
        for place, (task, (_, *goals)) in enumerate(TASKS.items()):
            if other in main[task]:
                gain = median(main[task]["litpost"]["rates"]) / median(main[task][other]["rates"])
                bars = axes.barh(-place, gain, color=colour)
                axes.bar_label(bars, [f"{gain:.1f}x"], label_type="center", color="white")
                axes.vlines(goals[side], -place - 0.45, -place + 0.45, color="black")
        axes.set(title=title, xlabel="Times as fast on two CPU cores; the line is the goal")
        axes.set_yticks([-place for place in range(len(TASKS))], [name for name, *_ in TASKS.values()])
        axes.spines[["top", "right"]].set_visible(False)
    return figure


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(rewritten(path), encoding="utf-8")
    chart(read()[0]["main"]).savefig(ROOT / "docs/speed.png", dpi=110)
