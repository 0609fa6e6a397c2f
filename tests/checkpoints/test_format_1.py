"""Run folders in checkpoint format 1, which every later release must open. Never write them again.

Each stopped after step 3: `whole` is SFT, and `sharded` is DPO with LoRA on two FSDP2 ranks. The safetensors
beside them are the weights that were exported then, and after going on to step 5.
"""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support import assert_close_in_norm, flat


@pytest.fixture(autouse=True)
def _stored(tmp_path):
    shutil.copytree(Path(__file__).with_name("format_1"), tmp_path, dirs_exist_ok=True)


def weights(path):
    return flat(weight for _, weight in sorted(load_file(path).items()))


@pytest.mark.parametrize("run", ["whole", "sharded"])
def test_it_exports(run, litpost):
    litpost("export", run, "model", *["--base=base"] * (run == "sharded"))
    torch.testing.assert_close(weights("model/model.safetensors"), weights(f"{run}_after_3.safetensors"))


@pytest.mark.parametrize("run", ["whole", "sharded"])
def test_it_resumes_with_its_optimizer_and_its_place_in_the_data(run, litpost):
    litpost(
        "fit",
        f"--config={run}/config.yaml",
        "--trainer.max_steps=5",
        "--trainer.strategy=auto",
        "--trainer.devices=1",
    )
    start, expected = (weights(f"{run}_after_{step}.safetensors") for step in (3, 5))
    assert_close_in_norm(weights(f"{run}/export/model.safetensors") - start, expected - start, 1e-3)
