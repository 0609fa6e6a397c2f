import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from litpost import UsageError
from litpost.callbacks import ExportModel
from tests.runs import AtStep, Scripted, names_in, run, run_until
from tests.support import flat, uneven_chats


def weights_in(folder):
    return flat(AutoModelForCausalLM.from_pretrained(folder).parameters())


def test_it_exports_at_an_interval_on_each_new_best_and_at_the_end_across_a_resume():
    seen = {}

    def settings():
        notes = [
            AtStep(step, lambda each: seen.update({each.global_step: flat(each.model.parameters())}))
            for step in (3, 4)
        ]
        callbacks = [Scripted(), ExportModel(every_n_train_steps=3, monitor="val/reward"), *notes]
        return {
            "steps": 7,
            "callbacks": callbacks,
            "data": {"validation": uneven_chats(2)},
            "val_check_interval": 1,
        }

    run_until(4, **settings())
    assert not Path("run/export").exists()
    final = run(**settings()).weights
    assert names_in("run/exports") == ["best", "step_000003", "step_000006"]
    for folder, weights in (("exports/step_000003", seen[3]), ("exports/best", seen[4]), ("export", final)):
        assert torch.equal(weights_in(f"run/{folder}"), weights)


def test_without_merge_only_adapters_are_written():
    run("dpo-lora", callbacks=[ExportModel(every_fraction=0.6, merge=False)])
    found = sorted(str(path) for path in Path("run").rglob("*.safetensors"))
    assert found == [f"run/{name}/adapter_model.safetensors" for name in ("adapter", "exports/step_000003")]
    with pytest.raises(UsageError, match="there is no adapter"):
        run(folder="other", callbacks=[ExportModel(merge=False)])


def test_each_export_is_uploaded_to_its_branch_of_a_private_repository(hub):
    run("dpo-lora", callbacks=[ExportModel(every_n_train_steps=3, hub_repo="me/model")])
    assert hub.private
    assert {name: json.loads(files["training.json"])["step"] for name, files in hub.branches.items()} == {
        "step_000003": 3,
        "main": 5,
    }
    assert hub.branches["main"] == {path.name: path.read_bytes() for path in Path("run/export").iterdir()}


def test_a_failed_upload_loses_neither_the_run_nor_the_export(hub):
    hub.refuses = True
    with pytest.warns(UserWarning, match=r"Storage quota exceeded.*The export is safe in run/export"):
        final = run(callbacks=[ExportModel(every_n_train_steps=2, hub_repo="me/model")]).weights
    assert torch.equal(weights_in("run/export"), final) and len(names_in("run/exports")) == 2
    hub.refuses = False
    run(callbacks=[ExportModel(hub_repo="me/model")])
    assert "model.safetensors" in hub.branches["main"]


def test_a_run_from_anothers_checkpoint_spares_an_export_that_is_there():
    run_until(2, folder="source")
    run(callbacks=[ExportModel()])
    shutil.rmtree("run/checkpoints")
    with pytest.raises(UsageError, match="holds the export of a finished run"):
        run(callbacks=[ExportModel()], ckpt_path="source/checkpoints/step_000002.ckpt")
