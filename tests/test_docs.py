"""The documentation's examples, run on a tiny model."""

import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from litpost import ChatData
from tests.support import fit, plain_log_probs, uneven_chats
from tests.tiny import tiny_model

ROOT = Path(__file__).parents[1]


def run_example(page, model_folder):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    names = {"__name__": "example"}
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", model_folder), names)
    return names


def test_the_readmes_program_trains_and_exports(model_folder):
    run_example("README.md", model_folder)
    assert not torch.equal(
        AutoModelForCausalLM.from_pretrained("my-model").lm_head.weight, tiny_model().lm_head.weight
    )


def test_the_added_algorithm_has_its_stated_loss(model_folder):
    module, rows = run_example("docs/architecture.md", model_folder)["DFT"](model_folder), uneven_chats()
    history = fit(module, ChatData(rows, batch_size=len(rows)), steps=1)
    sequences = [module.encode(row, module.chat).sequences[0] for row in rows]
    log_probs = torch.cat([plain_log_probs(tiny_model(), sequence) for sequence in sequences])
    assert history.series("train/loss") == pytest.approx(
        [-(log_probs.exp() * log_probs).mean().item()], rel=1e-5
    )


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
