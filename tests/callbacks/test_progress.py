import re

import pytest

from litpost import ChatData
from litpost.callbacks import StepProgress
from tests.support import fit, sft, uneven_chats


@pytest.mark.parametrize("steps", [2, 9], ids=["within an epoch", "over several"])
def test_the_bar_counts_the_steps_of_the_whole_run(steps, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    data = ChatData(uneven_chats(8), batch_size=2)
    fit(sft(), data, steps, [StepProgress()], enable_progress_bar=True)
    shown = re.findall(r"(\d+)/(\d+) \[.*?loss=.*?tokens/s=", capsys.readouterr().out)
    assert list(dict.fromkeys(shown)) == [(str(step + 1), str(steps)) for step in range(steps)]


def test_a_log_file_gets_whole_lines(capsys):
    fit(sft(), uneven_chats(), 3, [StepProgress()], enable_progress_bar=True)
    shown = capsys.readouterr().out
    assert shown.startswith("Step 1/3: loss=") and "\nStep 3/3: loss=" in shown and "\r" not in shown
