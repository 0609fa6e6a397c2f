"""The documentation's examples, run on a tiny model."""

import inspect
import re
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from litpost import ChatData, callbacks, graders, tracking
from litpost.algorithms import memory
from litpost.environments import SQLEnvironment
from litpost.models.reactive import ReactiveConfig
from litpost.objectives import Overlong
from tests.support import (
    assert_close_in_norm,
    dpo,
    env_grpo,
    fit,
    gradient_of,
    grpo,
    kto,
    labelled,
    low_ids,
    pairs,
    plain_log_probs,
    ppo,
    prompts,
    rated,
    reward_modeling,
    sft,
    uneven_chats,
)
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


def test_the_manuals_environment_is_played(model_folder):
    metrics = run_example("docs/environments.md", model_folder)["module"].trainer.callback_metrics
    assert metrics["train/turns"] > 1 and metrics["train/failed"] == 0


def test_the_added_algorithm_is_short_and_has_its_stated_loss(model_folder):
    page = "docs/new-algorithm.md"
    assert (ROOT / page).read_text(encoding="utf-8").split("```")[1].count("\n") < 60
    module = run_example(page, model_folder)["BestOfN"](model_folder, [low_ids], samples=3, max_new_tokens=6)
    history = fit(module, prompts(4), steps=1)
    [rollout], model = history.rollouts, tiny_model()
    best = [max(rollout[start : start + 3], key=lambda each: each.reward) for start in range(0, 12, 3)]
    loss = -torch.cat([plain_log_probs(model, each.sequences[0]) for each in best]).mean()
    assert history.series("train/loss") == pytest.approx([loss.item()], rel=1e-5)
    assert_close_in_norm(history.gradients[0], gradient_of(loss, model), 1e-4)


@pytest.mark.parametrize(
    ("page", "module", "rows"),
    [
        ("sft", sft, uneven_chats),
        ("dpo", dpo, pairs),
        ("kto", kto, labelled),
        ("reward-modeling", reward_modeling, rated),
        (
            "grpo",
            partial(grpo, kl_beta=0.1, kl_in_reward=True, resampling_rounds=1, overlong=Overlong()),
            prompts,
        ),
        ("ppo", partial(ppo, entropy_bonus=0.1, critic_warmup=0), prompts),
        ("environments", env_grpo, prompts),
    ],
)
def test_every_option_and_metric_is_documented(page, module, rows):
    pages = [page, "training", "tracking", *["online"] * (rows is prompts), *["grpo"] * (module is env_grpo)]
    text = "".join((ROOT / f"docs/{name}.md").read_text(encoding="utf-8") for name in pages)
    module = module()
    logged = {
        re.sub(r"(?<!seconds)/(low_ids|environment)", "/NAME", name.removeprefix("train/"))
        for name in fit(module, rows(), steps=1).metrics[0]
        if name.startswith("train/")
    }
    ours = [kind for kind in type(module).__mro__ if kind.__module__.startswith("litpost")]
    options = {name for kind in ours for name in inspect.signature(kind).parameters} - {"kwargs"}
    assert {name for name in logged if f"train/{name}`" not in text} == set()
    assert {name for name in options if f"`{name}`" not in text} == set()


WATCHERS = sorted({*callbacks.__all__} - {"RunCheckpoint", "ExportModel", "StepProgress"})
GRADERS = [
    kind for kind in vars(graders).values() if isinstance(kind, type) and issubclass(kind, graders.Grader)
]


@pytest.mark.parametrize(
    ("pages", "kind"),
    [
        (["runs"], callbacks.RunCheckpoint),
        (["export"], callbacks.ExportModel),
        *((["callbacks"], getattr(callbacks, name)) for name in WATCHERS),
        (["tracking"], tracking.MLflow),
        (["tracking"], tracking.WandB),
        (["data"], ChatData),
        (["sql"], SQLEnvironment),
        *((["mrl"], kind) for kind in (memory.Stage, *memory.MRL.__mro__[:3])),
        *(
            (["memory", "training"], getattr(memory, name))
            for name in memory.__all__
            if name not in ("MRL", "Stage")
        ),
        (["memory"], ReactiveConfig),
        *((["graders", "judges", "mrl"], kind) for kind in (*GRADERS, graders.Endpoint, graders.LocalModel)),
    ],
)
def test_every_option_of_a_part_is_documented(pages, kind):
    text = "".join((ROOT / f"docs/{page}.md").read_text(encoding="utf-8") for page in pages)
    assert [
        name
        for name in inspect.signature(kind).parameters
        if name != "kwargs" and not re.search(rf"\b{name}[`:=,)]", text)
    ] == []


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
