from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from litpost import SFT, UsageError
from litpost.models import context_length, frozen_copy
from tests.support import fit, sft, uneven_chats
from tests.tiny import CHATML, EOS, TURN_END, tiny_model, tiny_tokenizer


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_an_export_loads_in_plain_transformers(architecture):
    module = sft(architecture, lr=1e-2)
    fit(module, uneven_chats(), precision="bf16-mixed")
    module.export("out")
    loaded, report = AutoModelForCausalLM.from_pretrained(
        "out", output_loading_info=True, attn_implementation="eager"
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    ids = torch.tensor([[1, 2, 3, 4]])
    assert torch.equal(loaded(ids).logits, module.actor(ids).logits)
    assert not torch.allclose(loaded(ids).logits, tiny_model(architecture)(ids).logits)
    assert AutoTokenizer.from_pretrained("out").chat_template == CHATML


def test_an_export_stops_at_the_templates_terminator_and_keeps_odd_generation_settings():
    model = tiny_model(eos_token_id=EOS)
    model.generation_config.temperature = 0.3  # Without do_sample, which Transformers refuses to save.
    SFT(model, tokenizer=tiny_tokenizer(eos_token="</s>")).export("out")
    settings = AutoModelForCausalLM.from_pretrained("out").generation_config
    assert (settings.eos_token_id, settings.temperature) == ([EOS, TURN_END], 0.3)


def test_exporting_over_the_folder_that_was_loaded():
    sft().export("out")
    Path("out/notes.txt").write_text("mine")
    module = SFT("out", lr=1e-2)
    fit(module, uneven_chats())
    module.export("out")
    assert torch.equal(SFT("out").actor.lm_head.weight, module.actor.lm_head.weight)
    assert Path("out/notes.txt").read_text() == "mine"


def test_a_failed_export_leaves_the_earlier_one(monkeypatch):
    sft().export("out")
    before = {path.name: path.read_bytes() for path in Path("out").iterdir()}
    module = sft("gpt2")

    def disk_is_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(module.tokenizer, "save_pretrained", disk_is_full)
    with pytest.raises(UsageError, match="Cannot export to out: No space left"):
        module.export("out")
    assert {path.name: path.read_bytes() for path in Path("out").iterdir()} == before


def test_what_cannot_be_loaded_is_named():
    with pytest.raises(UsageError, match=r"Cannot load the actor '\./missing'"):
        SFT("./missing")
    with pytest.raises(UsageError, match="pass its tokenizer"):
        SFT(tiny_model())
    tiny_model("gpt2").save_pretrained("no-tokenizer")
    with pytest.raises(UsageError, match="tokenizer"):
        SFT("no-tokenizer")
    tiny_model().model.save_pretrained("no-head")
    with pytest.raises(UsageError, match=r"random values: lm_head\.weight"):
        SFT("no-head", tokenizer=tiny_tokenizer())


def test_a_frozen_copy_is_smaller_only_where_nothing_is_lost():
    model = tiny_model().bfloat16().float()
    model.lm_head.weight.data += 1e-5
    copy = frozen_copy(model)
    assert (copy.model.embed_tokens.weight.dtype, copy.lm_head.weight.dtype) == (
        torch.bfloat16,
        torch.float32,
    )
    for kept, weight in zip(copy.parameters(), model.parameters(), strict=True):
        assert (
            torch.equal(kept.float(), weight)
            and kept.data_ptr() != weight.data_ptr()
            and not kept.requires_grad
        )


def test_the_context_ends_where_rope_would_switch():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    assert context_length(tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=64)) == 64
    assert context_length(tiny_model("gpt2", n_positions=48)) == 48
    assert context_length(tiny_model("bloom")) is None
