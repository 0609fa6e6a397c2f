import math

import pytest
import torch

from litpost import SFT, ChatData, RewardModeling, UsageError
from litpost.data import TokenSequence
from tests.reactive import (
    as_tensor,
    autoregressive,
    aware,
    build,
    form,
    joint,
    masked,
    plain_distributions,
    plain_memory,
    pretraining,
    reactive_model,
    recall_rows,
    sequences_of,
    uneven_rows,
)
from tests.support import (
    PLAIN_SGD,
    assert_close_in_norm,
    assert_runs_agree,
    chat,
    fit,
    gradient_of,
)
from tests.tiny import tiny_model

KINDS = {
    "masked": masked,
    "autoregressive": autoregressive,
    "joint": joint,
    "pretraining": pretraining,
    "aware": aware,
}


def whole_sequences(rows):
    return [
        TokenSequence.of_completion(each.ids[:1], each.ids[1:]) for row in rows for each in sequences_of(row)
    ]


def first_step(module, rows, clozes=None):
    if clozes is not None:
        items = module.items
        module.items = lambda batch: clozes.extend(found := items(batch)) or found
    return fit(module, rows, 1)


def assert_is_loss(history, loss, model):
    assert history.series("train/loss") == pytest.approx([loss.item()], rel=1e-5)
    assert_close_in_norm(history.gradients[0], gradient_of(loss, model), 1e-4)


def test_the_autoregressive_loss_is_a_mean_over_real_tokens():
    model, rows = reactive_model(), uneven_rows()
    sequences = [*whole_sequences(rows), form().text("red cat")]
    found = [plain_distributions(model, each, model.new_memory().detach()) for each in sequences]
    everything, chosen = map(torch.cat, zip(*found, strict=True))
    assert_is_loss(
        history := first_step(autoregressive(), [*rows, {"text": "red cat"}]), -chosen.mean(), model
    )
    assert history.series("train/perplexity") == pytest.approx([math.exp(-chosen.mean().item())], rel=1e-4)
    assert history.series("train/accuracy") == pytest.approx(
        [(everything.amax(1) == chosen).float().mean().item()]
    )


def guessed(model, cloze):
    states = model.encode(as_tensor(cloze.seen), torch.ones(1, len(cloze.seen)).bool(), model.new_memory())
    log_probs = model.encoder.head(model.encoder.transform(states[0, -1])).log_softmax(-1)
    return states, log_probs[cloze.hidden.trained].gather(
        1, as_tensor(cloze.hidden.ids[cloze.hidden.trained]).T
    )[:, 0]


def test_the_masked_loss_is_at_the_masks():
    model, clozes = reactive_model(), []
    history = first_step(masked(), uneven_rows(), clozes)
    assert_is_loss(history, -torch.cat([guessed(model, each)[1] for each in clozes]).mean(), model)


def test_words_are_masked_at_their_rate_and_anew_in_each_step():
    module, clozes = masked(lr=0), []
    items = module.items
    module.items = lambda batch: clozes.extend(found := items(batch)) or found
    fit(module, [{"text": f"{index} " + "red " * 100} for index in range(20)] + [{"text": "cat"}], 2)
    for each in clozes:
        assert ((each.seen == form().ids["mask"]) == each.hidden.trained).all() and each.hidden.trained.any()
        assert form().is_word(each.hidden.ids[each.hidden.trained]).all()
    assert sum(each.hidden.target_count for each in clozes) / 4100 == pytest.approx(0.15, abs=0.02)
    assert (clozes[0].seen != clozes[21].seen).any()


def test_the_joint_loss_adds_both_and_the_decoder_does_not_train_the_encoder():
    model, clozes, rows = reactive_model(), [], uneven_rows()
    history = first_step(joint(encoder_loss_scale=0.3), rows, clozes)
    states, guesses = zip(*(guessed(model, each) for each in clozes), strict=True)
    pairs = zip(whole_sequences(rows), states, strict=True)
    decoder_loss = -torch.cat(
        [plain_distributions(model, each, memory.detach())[1] for each, memory in pairs]
    ).mean()
    encoder_loss = -torch.cat(guesses).mean()
    assert_is_loss(history, decoder_loss + 0.3 * encoder_loss, model)
    [metrics] = history.metrics
    assert metrics["train/decoder_loss"] == pytest.approx(decoder_loss.item(), rel=1e-5)
    assert metrics["train/encoder_perplexity"] == pytest.approx(encoder_loss.exp().item(), rel=1e-4)


def test_the_target_of_pretraining_is_made_of_the_encoders_states():
    """With a slot for each token."""
    model, rows = (
        reactive_model(slots=7),
        [
            {
                "query": "red cat",
                "answer": "ok",
                "interactions": [{"query": "blue", "answer": "dog fox"}] * count,
            }
            for count in (2, 0)
        ],
    )
    cosines = []
    for row in rows:
        old = model.new_memory().detach()
        for sequence, share in zip(sequences_of(row), (0.9, 0.4, 0.4), strict=False):
            allowed = torch.ones(1, 7).bool()
            encoded = model.encode(as_tensor(sequence.ids), allowed, old).detach()
            new = model.memory(old, encoded, allowed)
            cosines.append(torch.cosine_similarity(new, (1 - share) * old + share * encoded, -1).mean())
            old = new.detach()
    history = first_step(pretraining(reactive_model(slots=7), new_shares=(0.9, 0.4)), rows)
    assert_is_loss(history, 1 - torch.stack(cosines).mean(), model)


@pytest.mark.parametrize(
    "options", [{}, {"interactions": 2}, {"detach_memory": True}, {"activation_checkpointing": True}]
)
def test_each_answer_is_trained_from_the_memory_of_those_before(options):
    model, rows, found = reactive_model(), uneven_rows(), []
    for row in rows:
        memory = model.new_memory()
        for turn, sequence in enumerate(sequences_of(row, options.get("interactions"))):
            found.append(plain_distributions(model, sequence, memory)[1])
            memory = plain_memory(
                model, [sequence.ids], memory.detach() if turn and options.get("detach_memory") else memory
            )
    assert_is_loss(first_step(aware(**options), rows), -torch.cat(found).mean(), model)


@pytest.mark.parametrize(
    ("name", "trained"),
    [
        ("masked", ("encoder.", "decoder.embedding")),
        ("autoregressive", ("decoder.",)),
        ("joint", ("encoder.", "decoder.")),
        ("pretraining", ("memory.layers.",)),
        ("aware", ("decoder.", "encoder.blocks.", "memory.")),
    ],
)
def test_each_stage_learns_and_changes_only_its_parts(name, trained):
    history = fit(module := KINDS[name](lr=1e-2), recall_rows(8), 25)
    assert history.series("train/loss")[-1] < 0.8 * history.series("train/loss")[0]
    before, after = reactive_model().state_dict(), module.actor.state_dict()
    assert {each for each in before if not torch.equal(before[each], after[each])} == {
        each for each in before if each.startswith(trained)
    }


@pytest.mark.parametrize("name", KINDS)
def test_neither_the_budget_nor_the_validation_batch_changes_a_result(name):
    def run(budget, size):
        module = KINDS[name](
            reactive_model(memory_norm="running_per_slot"), micro_batch_tokens=budget, **PLAIN_SGD
        )
        return fit(module, ChatData(uneven_rows(), uneven_rows(4), validation_batch_size=size), 3)

    assert_runs_agree(found := run(1, 1), run(4096, 64))
    assert "val/loss" in found.metrics[-1]


def test_validation_is_the_training_loss_and_does_not_add_up_over_runs():
    module, data = aware(lr=0), ChatData(uneven_rows(), uneven_rows())
    history = fit(module, data, 3)
    assert (
        history.metrics[-1]["val/loss"]
        == history.metrics[-2]["val/loss"]
        == pytest.approx(history.series("train/loss")[0])
    )


def test_a_running_norm_moves_once_a_step_towards_the_slots_rms():
    fit(module := aware(reactive_model(memory_norm="running"), interactions=1), recall_rows(3), 1)
    rms = reactive_model(memory_norm="running").new_memory()[0, 0].square().mean(-1).sqrt().mean()
    assert module.actor.memory.layers[0].norm.rms.item() == pytest.approx(0.9 + 0.1 * rms.item())


@pytest.mark.filterwarnings("ignore:With precision='bf16-true'")
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("name", KINDS)
def test_half_precision_is_close_and_leaves_ids_whole(name, precision):
    found = fit(KINDS[name](), uneven_rows(), 1, precision=precision)
    assert max(sequences_of(uneven_rows()[0])[0].ids) > 256  # Which bf16 could not hold.
    assert_close_in_norm(found.gradients[0].float(), fit(KINDS[name](), uneven_rows(), 1).gradients[0], 0.05)


def test_messages_and_records_are_the_same_conversation():
    record = {"query": "red", "answer": "ok", "interactions": [{"query": "which", "answer": "red"}]}
    rows = [
        record,
        {"messages": chat("red", "ok", "which", "red")},
        {"prompt": chat("red", "ok", "which"), "completion": "red"},
    ]
    assert len({fit(aware(), [row], 1).series("train/loss")[0] for row in rows}) == 1


def test_a_long_interaction_is_cut_only_on_request():
    rows = [{"messages": chat("red " * 200, "ok", "which", "red " * 200)}]
    with pytest.raises(UsageError, match="206 tokens, over the limit of 128"):
        fit(aware(), rows, 1)
    with pytest.warns(UserWarning, match="were truncated"):
        fit(module := aware(), ChatData(rows, long_rows="truncate"), 1)
    assert module.token_counts == {"prompt": 132, "trained": 124}


@pytest.mark.parametrize(
    ("module", "row", "message"),
    [
        (
            lambda: aware(interactions=4),
            recall_rows(1)[0],
            "row 1: it has 3 interactions after its opening, and needs 4",
        ),
        (aware, {"messages": chat("a", "b", "c")}, "end with the assistant's"),
        (
            aware,
            {"query": "a", "answer": "b", "interactions": [{"query": "c"}]},
            "an 'answer' in each interaction",
        ),
        (aware, {"query": "a", "answer": 5}, "'answer' must be a string"),
        (aware, {"text": "a"}, "needs 'query' and 'answer'"),
        (lambda: aware(tiny_model()), {}, "trains a reactive model, not a LlamaForCausalLM"),
        (lambda: aware(lora=True), {}, "lora cannot apply"),
        (lambda: build(SFT), {"text": "a"}, "A reactive model cannot apply here"),
        (lambda: build(RewardModeling), {}, "A reactive model cannot apply here"),
    ],
)
def test_mistakes_are_named(module, row, message):
    with pytest.raises(UsageError, match=message):
        fit(module(), [row])
