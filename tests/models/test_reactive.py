import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

from litpost import ReactiveChat, ReactiveModel, UsageError
from litpost.data import ChatFormat, TokenSequence
from litpost.models.reactive import ReactiveConfig, ReactiveCritic, ReactiveRunner
from litpost.models.reactive.layers import Norm, Rotary
from litpost.sampling import Request, SamplingRules
from litpost.sampling.reactive import ReactiveSampler
from tests.reactive import (
    as_tensor,
    form,
    plain_distributions,
    plain_memory,
    reactive_model,
    reactive_tokenizer,
    sequences_of,
    uneven_rows,
)
from tests.support import chat, flat

VARIANTS = [
    {},
    {"gate": "none", "memory_norm": "layer", "memory_init": "normal", "learn_initial_memory": False},
    {"gate": "tanh", "dynamic_gate": True, "memory_norm": "running", "slot_attention": "slots"},
    {
        "gate_per_slot": False,
        "dynamic_gate": True,
        "memory_norm": "running_per_slot",
        "memory_init": "uniform",
    },
    {"slot_attention": "layers", "encoder_reads_memory": True, "memory_init": "ones"},
]


@pytest.mark.parametrize("settings", VARIANTS)
def test_each_row_has_a_memory_of_its_own_whatever_is_beside_it(settings):
    model, rows = (
        reactive_model(**settings),
        [[each.ids for each in sequences_of(row)] for row in uneven_rows()],
    )
    together = ReactiveRunner(model).replay(rows, model.new_memory(len(rows)))[-1]
    assert together.shape == (5, 2, 3, 16) and not torch.allclose(together[0], together[3])
    torch.testing.assert_close(together, torch.cat([plain_memory(model, each) for each in rows]))


def test_every_token_sees_every_slot_and_no_later_token():
    model, ids = reactive_model(), as_tensor([1, 2, 30, 40, 50])
    memory = torch.randn(1, 2, 3, 16, requires_grad=True)
    [gradient] = torch.autograd.grad((logits := model(ids, memory))[0, 0].square().sum(), memory)
    assert (gradient.abs().sum(-1) > 0).all()
    torch.testing.assert_close(model(ids[:, :3], memory), logits[:, :3])
    torch.testing.assert_close(model(ids, memory.flip(2)), logits)  # Slots have no positions.


def test_the_encoder_reads_both_ways_and_a_write_knows_the_order():
    model = reactive_model()
    first, second = (
        model.encode(as_tensor([1, 30, last]), torch.ones(1, 3).bool(), model.new_memory())
        for last in (40, 50)
    )
    assert first.shape == (1, 2, 3, 16) and not torch.allclose(first[:, 0, 0], second[:, 0, 0])
    assert not torch.allclose(plain_memory(model, [[30, 40]]), plain_memory(model, [[40, 30]]))


def test_rotary_positions_are_llamas():
    heads, positions = torch.randn(2, 2, 5, 8), torch.randint(100, (2, 5))
    angles = LlamaRotaryEmbedding(LlamaConfig(hidden_size=16, num_attention_heads=2))(heads, positions)
    expected, _ = apply_rotary_pos_emb(heads, heads, *angles)
    torch.testing.assert_close(
        Rotary.at(positions, reactive_model().config)(heads), expected, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("centres", [False, True])
def test_a_norm_divides_by_the_rms_and_not_by_its_root(centres):
    (norm := Norm(16, centres)).start()
    states = 100 * torch.randn(4, 16) + 30
    expected = (
        functional.layer_norm(states, [16])
        if centres
        else states / states.square().mean(1, keepdim=True).sqrt()
    )
    torch.testing.assert_close(norm(states), expected)


@pytest.mark.parametrize(
    ("gate", "blend"),
    [
        ("none", lambda old, update: old + update),
        ("sigmoid", lambda old, update: 0.668188 * update + 0.331812 * old),
        ("tanh", lambda old, update: 1.604368 * update + 0.395632 * old),
    ],
)
def test_a_write_follows_its_formula(gate, blend):
    model, seen = reactive_model(gate=gate), {}
    layer = model.memory.layers[0]
    if gate != "none":
        layer.gate.data.fill_(0.7)
    layer.attention.register_forward_hook(
        lambda _, inputs, update: seen.update(queries=inputs[0], update=update)
    )
    old = 3 * torch.randn(1, 2, 3, 16)
    new, share = plain_memory(model, [[1, 30, 40]], old), torch.tensor(-2.0).sigmoid()
    torch.testing.assert_close(
        seen["queries"], share * functional.rms_norm(old[:, 0], [16]) + (1 - share) * old[:, 0]
    )
    torch.testing.assert_close(new[:, 0], blend(old[:, 0], seen["update"]))


@pytest.mark.parametrize("settings", VARIANTS)
def test_it_saves_and_loads_whole_or_in_parts(settings):
    model, ids = reactive_model(**settings), as_tensor([1, 2, 30, 40])
    model.save_pretrained("whole")
    for name in ("decoder", "encoder", "memory"):
        getattr(model, name).save_pretrained(name)
    for loaded in (
        ReactiveModel.from_pretrained("whole"),
        AutoModelForCausalLM.from_pretrained("whole"),
        ReactiveModel.from_parts("decoder", "encoder", "memory"),
    ):
        assert torch.equal(flat(loaded.state_dict().values()), flat(model.state_dict().values()))
        torch.testing.assert_close(
            loaded(ids, plain_memory(loaded, ids)), model(ids, plain_memory(model, ids))
        )
    with pytest.raises(UsageError, match="does not hold a MemoryAttention"):
        ReactiveModel.from_parts("decoder", "encoder", "decoder")


@pytest.mark.parametrize("slots", [2, 5])
def test_a_resized_memory_keeps_the_slots_that_it_had(slots):
    model, ids = reactive_model(), [[1, 30, 40]]
    resized = plain_memory(model.with_slots(slots), ids)
    assert resized.shape[2] == slots
    torch.testing.assert_close(resized[:, :, :3], plain_memory(model, ids)[:, :, :slots])


@pytest.mark.parametrize("settings", VARIANTS)
def test_the_parts_hold_each_parameter_once(settings):
    model = reactive_model(**settings)
    held = [
        id(weight) for modules in model.parts().values() for each in modules for weight in each.parameters()
    ]
    assert sorted(held) == sorted(map(id, model.parameters()))


@pytest.mark.parametrize("reads_memory", [False, True])
def test_a_critic_ignores_padding_and_only_an_aware_one_reads_memory(reads_memory):
    model = reactive_model()
    critic = ReactiveCritic.for_actor(model.decoder, model.encoder, None, reads_memory)
    ids, allowed = ReactiveRunner(model).padded([np.array([1, 30]), np.array([1, 30, 40, 50])])
    memory = torch.randn(2, 2, 3, 16)
    assert critic(ids, allowed, memory).tolist() == [0, 0]
    critic.value.weight.data.normal_()
    values = critic(ids, allowed, memory)
    torch.testing.assert_close(values[:1], critic(ids[:1, :2], allowed[:1, :2], memory[:1]))
    assert torch.equal(critic(ids, allowed, -memory), values) != reads_memory
    critic.save_pretrained("critic")
    torch.testing.assert_close(
        ReactiveCritic.for_actor(model.decoder, model.encoder, "critic", False)(ids, allowed, memory), values
    )


@pytest.mark.parametrize("cache_bytes", [None, 1])
def test_cached_decoding_gives_the_models_own_probabilities(cache_bytes):
    model, rules = reactive_model(), SamplingRules(9, 0.7, stop_ids=tuple(range(8, 400, 6)))
    memories = torch.randn(6, 2, 3, 16)
    requests = [Request(form().query("red " * row**2), (row,), memory=memories[row]) for row in range(6)]
    completions = ReactiveSampler(ReactiveRunner(model), form(), cache_bytes).sample(requests, rules)
    assert len({len(each.ids) for each in completions}) > 2
    for request, each in zip(requests, completions, strict=True):
        sequence = TokenSequence.of_completion(request.prompt, each.ids)
        _, expected = plain_distributions(model, sequence, request.memory[None], 0.7)
        assert each.log_probs == pytest.approx(expected.tolist(), abs=1e-5)


def test_a_history_in_a_prompt_goes_through_the_memory():
    model, prompt = (
        reactive_model(),
        ChatFormat(reactive_tokenizer()).prompt(chat("red", "ok", "cat dog", "no", "which")),
    )
    [answer] = ReactiveSampler(ReactiveRunner(model), form()).sample(
        [Request(prompt, (0,))], SamplingRules(3)
    )
    memory = plain_memory(
        model, [form().interaction(*each).ids for each in (("red", "ok"), ("cat dog", "no"))]
    )
    _, expected = plain_distributions(
        model, TokenSequence.of_completion(form().query("which"), answer.ids), memory
    )
    assert answer.log_probs == pytest.approx(expected.tolist(), abs=1e-5)


@torch.no_grad()
def test_a_chat_keeps_only_a_memory_of_one_size():
    model = reactive_model()
    talk, memory = ReactiveChat(model, reactive_tokenizer()), model.new_memory()
    for query in ("red", "which colour", "cat"):
        ids = form().query(query).tolist()
        for _ in range(3):
            ids.append(int(model(as_tensor(ids), memory)[0, -1].argmax()))
        assert talk.say(query, 3) == reactive_tokenizer().decode(ids[-3:], skip_special_tokens=True)
        torch.testing.assert_close(
            talk.memory, memory := plain_memory(model, [[*ids, form().ids["end"]]], memory)
        )
    talk.reset()
    assert torch.equal(talk.memory, model.new_memory())
    with pytest.raises(UsageError, match="an interaction may have 128"):
        talk.say("red " * 200)


@given(st.text(st.characters(codec="utf-8"), max_size=30) | st.just("a <|end|><|start|> b"))
def test_any_text_survives_the_tokenizer_and_makes_no_marker(text):
    words = form().words(text)
    assert form().is_word(np.array(words)).all()
    assert reactive_tokenizer().decode(words) == text.removeprefix(" ")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"slots": 0}, "slots must be"),
        ({"gate": "relu"}, "gate must be one of"),
        ({"hidden_size": 48}, "multiple of twice"),
    ],
)
def test_a_shape_that_cannot_be_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        ReactiveConfig(**settings)
