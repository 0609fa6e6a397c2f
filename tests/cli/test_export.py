import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from huggingface_hub import ModelCard

from litpost.callbacks import RunCheckpoint
from litpost.models.card import exported_step
from tests.runs import Scripted, names_in, run, run_until
from tests.support import uneven_chats
from tests.tiny import CHATML, TURN_END, tiny_model, tiny_tokenizer, with_vision_tower

IDS = torch.arange(3, 12)[None]


def saved(model, folder="base"):
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return {"actor": folder}


def assert_loads_as(folder, actor):
    loaded, report = type(actor).from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager"
    )
    assert not any(report.values())
    torch.testing.assert_close(loaded(IDS).logits, actor(IDS).logits, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "architecture"), [("grpo", "llama"), ("ppo", "gemma2"), ("reward", "gpt2"), ("sft", "gpt_oss")]
)
def test_a_checkpoint_alone_exports_what_the_module_would(name, architecture, litpost):
    module = run(name, options={"architecture": architecture}).module
    module.export("expected")
    shutil.move("run/checkpoints/step_000005.ckpt", "alone.ckpt")
    litpost("export", "alone.ckpt", "found")
    assert_loads_as("found", module.actor)
    assert names_in("found") == names_in("expected")
    for file in {"model.safetensors", "config.json", "tokenizer.json", "README.md"}:
        assert Path("found", file).read_bytes() == Path("expected", file).read_bytes()
    assert transformers.AutoTokenizer.from_pretrained("found").chat_template == CHATML
    if name == "grpo":
        assert transformers.GenerationConfig.from_pretrained("found").eos_token_id == [
            TURN_END,
            *range(0, 256, 8),
        ]


@pytest.mark.parametrize(
    ("name", "lora"),
    [
        ("dpo", {"r": 2}),
        ("reward", {"r": 2}),
        ("ppo", {"r": 2, "use_dora": True}),
        ("sft", {"r": 2, "init_lora_weights": "pissa", "modules_to_save": ["lm_head"]}),
    ],
)
def test_an_adapters_checkpoint_exports_on_its_base(name, lora, litpost):
    module = run(name, options=saved(tiny_model()) | {"lora": lora}).module
    litpost("export", "run", "merged")
    litpost("export", "run", "adapter", "--adapter")
    assert_loads_as("merged", module.actor)
    auto = peft.AutoPeftModelForSequenceClassification if name == "reward" else peft.AutoPeftModelForCausalLM
    loaded = auto.from_pretrained("adapter", **{"num_labels": 1} if name == "reward" else {})
    torch.testing.assert_close(loaded(IDS).logits, module.actor(IDS).logits, atol=2e-5, rtol=1e-5)


def test_frozen_weights_come_from_the_base_and_from_no_other(litpost):
    module = run(options=saved(with_vision_tower())).module
    Path("base").rename("moved")
    with pytest.raises(SystemExit, match="Give the model that the run started from as --base"):
        litpost("export", "run", "found")
    other = with_vision_tower()
    next(other.model.vision_tower.parameters()).data += 1
    with pytest.raises(SystemExit, match="other has other weights"):
        litpost("export", "run", "found", "--base", saved(other, "other")["actor"])
    litpost("export", "run", "found", "--base", "moved")
    assert_loads_as("found", module.actor)


def test_no_model_is_overwritten_but_an_earlier_export(litpost):
    run(folder="first", steps=1).module.export("stage")
    run(options={"actor": "stage", "lora": True})
    with pytest.raises(SystemExit, match="it is the adapter's base"):
        litpost("export", "run", "stage")
    with pytest.raises(SystemExit, match="not an export of litpost"):
        litpost("export", "run", saved(tiny_model())["actor"])


def test_a_run_exports_its_newest_or_its_best(litpost):
    saver, data = RunCheckpoint(monitor="val/reward", save_top_k=2), {"validation": uneven_chats(2)}
    run_until(3, saver=saver, callbacks=[Scripted()], data=data, val_check_interval=1)
    litpost("export", "run", "newest")
    litpost("export", "run", "best", "--best")
    assert [exported_step(Path(each)) for each in ("newest", "best")] == [3, 2]


def test_the_card_describes_the_run_and_never_replaces_what_a_person_wrote(litpost, tmp_path):
    run("grpo", options=saved(tiny_model()) | {"stop_strings": ["\n```\n<script>"]})
    litpost("export", "run", "model")
    card = ModelCard.load("model/README.md")
    assert card.data.library_name == "transformers" and "grpo" in card.data.tags
    assert json.loads(card.text.split("```json")[1].partition("\n```")[0])["settings"]["kl_beta"] == 0.1
    assert str(tmp_path) not in card.content
    Path("model/README.md").write_text(edited := card.content + "My notes.")
    litpost("export", "run", "model")
    assert Path("model/README.md").read_text() == edited


def test_an_upload_is_private_and_holds_only_the_export(litpost, hub):
    run()
    Path("model").mkdir()
    Path("model/.env").write_text("hush")
    hub.branches["main"] |= {"model-00001-of-00002.safetensors": b"old", "notes.txt": b"kept"}
    litpost("export", "run", "model", "--hub-repo", "me/model")
    assert hub.private and set(hub.branches["main"]) == {*names_in("model"), "notes.txt"} - {".env"}


def test_a_public_repository_gets_nothing_unless_that_is_asked_for(litpost, hub):
    run()
    hub.private = False
    with pytest.raises(SystemExit, match=r"it exists and is public.*The export is safe in model"):
        litpost("export", "run", "model", "--hub-repo", "me/model")
    assert not hub.branches and Path("model/model.safetensors").exists()
    litpost("export", "run", "model", "--hub-repo", "me/model", "--public")
    assert "model.safetensors" in hub.branches["main"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing", "model"], "There is no run or checkpoint at missing"),
        ([".", "model"], "There is no checkpoint in checkpoints"),
        (["run/.owner", "model"], "not a checkpoint"),
        (["run", "run/.owner"], "it is a file, not a folder"),
        (["run", "s3://bucket/model"], "is a URL"),
        (["run", "model", "--best"], "has no best checkpoint"),
        (["run", "model", "--adapter"], "There is no adapter"),
        (["run", "model", "--base=other"], "--base cannot apply"),
        (["run", "model", "--public"], "--public cannot apply"),
        (["run", "model", "--hub-repo=a/b/c"], "cannot name a repository"),
    ],
)
def test_a_mistake_is_named(arguments, message, litpost):
    run(steps=1)
    with pytest.raises(SystemExit, match=message):
        litpost("export", *arguments)
    assert not Path("model").exists()
