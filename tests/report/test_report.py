import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from PIL import Image, ImageColor

import litpost as package
from litpost.callbacks import Evaluate, GenerateSamples, RolloutLog, TokenCounter
from litpost.report import write_report
from litpost.report.charts import COLOURS, draw
from litpost.tracking import CSV, TensorBoard
from tests.runs import run
from tests.support import prompts, uneven_chats

MARKUP = """</td></table><script>document.title='taken'</script><img id="planted" src=x> {{ 7 * 7 }} &amp;"""


def logged(name="grpo", folder="run", **settings):
    return run(name, folder, **{"logger": CSV(), "log_every_n_steps": 1} | settings)


class Page(HTMLParser):
    """Its elements, and its text by the id of the last element that had one."""

    def __init__(self, source):
        super().__init__()
        self.elements, self.texts, self.section = [], {}, None
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        self.section = dict(attributes).get("id", self.section)

    def handle_data(self, data):
        self.texts[self.section] = self.texts.get(self.section, "") + data + " "


def chromium(path, *options):
    if not shutil.which("chromium") and not os.environ.get("REQUIRE_CHROMIUM"):
        pytest.skip("needs Chromium")
    quiet = ["--headless", "--no-sandbox", "--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = [
        "chromium",
        *quiet,
        f"--user-data-dir={Path.cwd()}/profile",
        *options,
        path.absolute().as_uri(),
    ]
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=120).stdout


def test_a_browser_shows_two_runs_and_markup_stays_text(litpost):
    rows, folders = [{"prompt": MARKUP, "level": 0}], ["first", "<i id=named>$x^$"]
    runs = []
    for folder, lr in zip(folders, (0.01, 0.002), strict=True):
        callbacks = [Evaluate(), GenerateSamples(), counter := TokenCounter()]
        runs.append(logged(folder=folder, options={"lr": lr}, data={"validation": rows}, callbacks=callbacks))
    litpost("report", *folders, "--output", path := Path("both.html"))

    page = Page(chromium(path, "--dump-dom"))
    assert not {"script", "link", "iframe", "i"} & {tag for tag, _ in page.elements}
    assert all(each["src"].startswith("data:image/svg") for tag, each in page.elements if tag == "img")
    assert "planted" not in page.texts and f"litpost: first, {folders[1]}" in page.texts[None]
    assert page.texts["conversations"].count(MARKUP) == 2
    assert (
        page.texts["conversations"].count("Before training")
        == page.texts["conversations"].count("After step 5")
        == 2
    )
    rewards = runs[1].series("train/reward")
    assert f"reward {rewards[0]:.3g} → {rewards[-1]:.3g}" in page.texts["summary"]
    assert f" {counter.totals['trained']:,} " in page.texts["summary"]
    assert (
        re.search(r"\slr 0.01 0.002\s", page.texts["differing"])
        and "group_size" not in page.texts["differing"]
    )
    assert re.search(r"group_size 4 4", page.texts["settings"])
    assert all(each in page.texts["phases"] for each in ("sampling", "forward and backward", "optimizer"))

    chromium(path, "--window-size=1200,1000", f"--screenshot={Path.cwd()}/page.png")
    pixels = np.array(Image.open("page.png").convert("RGB"))
    for colour in COLOURS[:2]:  # Far more than the keys have: the curves were drawn.
        assert (np.abs(pixels - np.array(ImageColor.getrgb(colour))).sum(-1) < 60).sum() > 900


@pytest.mark.parametrize("name", ["sft", "dpo", "kto", "reward", "ppo", "episodes"])
def test_every_algorithm_has_a_report(name):
    plays = name in ("ppo", "episodes")
    logged(
        name, callbacks=[RolloutLog(console=False)] * plays, logger=CSV() if plays else TensorBoard(), steps=2
    )
    page = Page(write_report("run").read_text(encoding="utf-8"))
    assert page.texts["headlines"].split()[0] == ("reward" if plays else "loss")
    assert ("In step 2" if plays else "kept no conversations") in page.texts["conversations"]


def test_the_history_and_the_reward_plot_hold_what_was_logged():
    trained = logged(callbacks=[Evaluate()], data={"validation": prompts(2)}, check_val_every_n_epoch=100)
    frame = package.history("run")
    assert frame.index.tolist() == list(range(6))
    assert frame["train/reward"][1:].tolist() == trained.series("train/reward")
    line, dots, *_ = (figure := package.plot_reward("run")).axes[0].lines
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert line.get_xydata().tolist() == [
        [step + 1, each] for step, each in enumerate(trained.series("train/reward"))
    ]
    assert dots.get_xydata().tolist() == [[0, frame["val/reward"][0]], [5, frame["val/reward"][5]]]


def test_other_data_other_metrics_and_a_breakdown_are_shown():
    for folder, count in (("a", 4), ("b", 5)):
        logged("sft", folder, data={"train": uneven_chats(count)}, steps=2)
    Path("b/logs/metrics.csv").write_text(
        "step,train/loss,train/seconds/step,mine,test/loss\n1,3,1,1,1\n2,nan,1,2,2\n"
    )
    page = Page(write_report("a", "b").read_text(encoding="utf-8"))
    assert "data.train.digest" in page.texts["differing"]
    assert "In b, train/loss is not finite at step 2" in page.texts["summary"]
    assert {"mine by step", "test/loss by step"} <= {each.get("alt") for _, each in page.elements}


@given(st.integers(0, 99_999))
def test_a_long_curve_is_thinned_and_keeps_its_spike(step):
    values = pd.Series(np.zeros(100_000))
    values[step] = 7
    draw(axes := Figure().subplots(), [pd.DataFrame({"train/loss": values})], "train/loss")
    assert [step, 7] in axes.lines[0].get_xydata().tolist() and len(axes.lines[0].get_xdata()) <= 400


def test_mistakes_are_named_and_no_file_is_lost(litpost):
    logged("sft", steps=1)
    Path("mine.html").write_text("mine")
    for arguments, message in (
        (["absent"], "no run folder at absent"),
        (["run/checkpoints"], "holds no logs of a run"),
        (["run", "-o", "mine.html"], "is not a report"),
        (["run", "-o", "absent/report.html"], "Cannot write"),
    ):
        with pytest.raises(SystemExit, match=message):
            litpost("report", *arguments)
    assert Path("mine.html").read_text() == "mine"
    with pytest.raises(package.UsageError, match="has a reward"):
        package.plot_reward("run")


def test_a_report_needs_no_torch():
    logged("sft", steps=1)
    code = "import sys, litpost.cli; litpost.cli.main(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, "report", "run"], check=True)
    assert Path("run/report.html").exists()
