"""Templates, new tokens, revisions, remote code, LongRoPE and router losses."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from litpost import DPO, SFT, ChatData, UsageError
from litpost.models import LanguageModel
from tests.data.test_layouts import CALLING
from tests.data.test_sources import prepared
from tests.models.test_language_model import assert_matches_plain, random_rows
from tests.support import (
    assert_close_in_norm,
    chat,
    fit,
    gradient_of,
    grpo,
    plain_log_probs,
    prompts,
    sft,
    uneven_chats,
)
from tests.tiny import CHATML, VOCABULARY, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:.*slower padded route")
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Rome"}}</tool_call>'


@pytest.mark.parametrize(("template", "end"), [("chatml", "<|im_end|>"), ("plain", "</s>")])
def test_a_base_model_gets_one_of_our_templates_and_exports_it(template, end):
    base = tiny_tokenizer(None, eos_token="</s>")
    with pytest.raises(UsageError, match="set chat_template to plain, chatml or your own"):
        fit(sft(tokenizer=base), uneven_chats())
    module = sft(tokenizer=base, chat_template=template)
    [row], _ = prepared([CALLING], module)
    [sequence] = row.sequences
    assert module.tokenizer.decode(sequence.ids[sequence.trained]) == f"{CALL}{end}A{end}"
    assert (
        '"city": {"type": "string"}' in module.tokenizer.decode(sequence.ids) and base.chat_template is None
    )
    module.export("out")
    exported = AutoTokenizer.from_pretrained("out")
    assert (
        exported.apply_chat_template(chat("Q"), add_generation_prompt=True)["input_ids"]
        == module.chat.prompt("Q").tolist()
    )
    assert (
        exported.convert_tokens_to_ids(end)
        in AutoModelForCausalLM.from_pretrained("out").generation_config.eos_token_id
    )


def test_a_users_template_comes_from_text_or_a_file():
    text = "{% for each in messages %}[{{ each.role }}]{{ each.content }}</s>{% endfor %}"
    text += "{{ '[assistant]' if add_generation_prompt }}"
    Path("mine.jinja").write_text("\ufeff" + text, encoding="utf-8")
    for given in (text, "mine.jinja"):
        module = sft(chat_template=given)
        assert module.tokenizer.decode(module.chat.prompt("Q")) == "[user]Q</s>[assistant]"
    with pytest.raises(UsageError, match="must be chatml, plain, a file or a Jinja template"):
        sft(chat_template="absent.jinja")
    with pytest.raises(UsageError, match="chat template refused it"):
        fit(sft(chat_template="{% for"), uneven_chats())


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "phi"])
def test_new_tokens_start_at_the_mean_learn_and_are_exported(architecture):
    module, before = sft(architecture, added_tokens=["<yes>", "<no>"], lr=1e-2), tiny_model(architecture)
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        old, new = (getattr(each, layer)().weight for each in (before, module.actor))
        torch.testing.assert_close(new, torch.cat([old, old.mean(0).expand(2, -1)]))
    fit(module, [{"prompt": "a", "completion": "<yes>"}, {"prompt": "b", "completion": "<no>"}], 120)
    module.export("out")
    assert SFT("out").generate(["a", "b"], 3) == ["<yes>", "<no>"]
    assert AutoModelForCausalLM.from_pretrained("out").config.vocab_size == VOCABULARY + 2


def test_new_tokens_are_refused_where_they_would_stay_untrained():
    with pytest.raises(UsageError, match="cannot apply with lora"):
        sft(lora=True, added_tokens=["<yes>"])


def test_a_revision_is_that_of_the_model_and_of_its_tokenizer(monkeypatch, tmp_path):
    """From the Hub's cache, offline."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (repository := tmp_path / "models--someone--tiny" / "refs").mkdir(parents=True)
    for seed, branch in enumerate(("main", "old")):
        (repository / branch).write_text(commit := str(seed) * 40)
        tiny_model(seed=seed).save_pretrained(folder := repository.parent / "snapshots" / commit)
        tiny_tokenizer(f"{branch} {CHATML}").save_pretrained(folder)
    module = DPO("someone/tiny", revision="old", reference="someone/tiny")
    assert torch.equal(
        module.actor.lm_head.weight, tiny_model(seed=1).lm_head.weight
    ) and module.tokenizer.chat_template.startswith("old")
    assert torch.equal(module.reference.lm_head.weight, tiny_model().lm_head.weight)
    with pytest.raises(UsageError, match="not a name on the Hub"):
        SFT(str(folder), revision="old")


def test_a_repositorys_code_runs_only_on_request(model_folder, monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    shutil.copytree(model_folder, "own")
    Path("own/code.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\nopen('ran', 'w').close()\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own_llama'\n"
        "class Own(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    config = json.loads(Path("own/config.json").read_text()) | {"model_type": "own_llama"}
    config["auto_map"] = {"AutoConfig": "code.OwnConfig", "AutoModelForCausalLM": "code.Own"}
    Path("own/config.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match=r"has code of its own\. Read it, and set trust_remote_code: true"):
        SFT("own")
    assert not Path("ran").exists()
    history = fit(module := SFT("own", trust_remote_code=True), uneven_chats(), 1)
    assert type(module.actor).__name__ == "Own" and history.series("train/loss") == fit(
        sft(), uneven_chats(), 1
    ).series("train/loss")
    module.export("out")
    assert Path("out/code.py").exists()


def long_rope():
    factors = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 4.0, 6.0, 8.0]}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 32} | factors
    return tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=32, sliding_window=40)


@pytest.mark.parametrize(
    "options",
    [{}, {"activation_checkpointing": True}, {"dropout": True}],
    ids=["packed", "recomputed", "padded"],
)
def test_rows_on_both_sides_of_a_rope_switch_and_past_a_window_match_each_alone(options):
    rows = random_rows([5, 80, 22, 23, 24, 9], shared=10)
    rows.append(
        (rows[1][0], [index < 15 for index in range(90)])
    )  # Long, though all that is trained is early.
    model = long_rope()
    assert_matches_plain(model, LanguageModel(model, torch.float32, **options), rows)


def test_only_sampling_stops_at_a_rope_switch():
    fit(module := sft(actor=long_rope()), uneven_chats(), 1)
    assert module.token_counts.total() > 7 * 32
    with pytest.raises(UsageError, match="over the limit of 22"):
        fit(grpo(actor=long_rope()), prompts(), 1)


@pytest.mark.parametrize("architecture", ["mixtral", "qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_router_loss_of_a_pack_is_that_of_transformers(architecture, checkpointing):
    rows = [{"input_ids": ids} for ids, _ in random_rows([9, 20])]
    module = sft(architecture, router_loss=0.5, activation_checkpointing=checkpointing)
    history, model = fit(module, ChatData(rows, shuffle=False), 1), tiny_model(architecture)
    sequences = [row.sequences[0] for row in prepared(rows)[0]]
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(each.inputs).long() for each in sequences], True, -1)
    balance = model(ids.clamp(min=0), attention_mask=(ids >= 0).long(), output_router_logits=True).aux_loss
    loss = -torch.cat([plain_log_probs(model, each) for each in sequences]).mean() + 0.5 * balance
    assert history.series("train/router_loss") == pytest.approx([balance.item()], rel=1e-5)
    assert_close_in_norm(history.gradients[0], gradient_of(loss, model), 1e-4)


def test_a_router_loss_needs_experts():
    with pytest.raises(UsageError, match="no mixture of experts"):
        sft(router_loss=0.01)
