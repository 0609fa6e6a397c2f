import pytest
import torch
from datasets import Dataset
from trl import KTOConfig, KTOTrainer

from litpost import ChatData, UsageError
from litpost.objectives import Constant
from tests.peer import SETTINGS, assert_same_gradients, train_peer
from tests.support import (
    PLAIN_SGD,
    assert_close_in_norm,
    fit,
    gradient_of,
    kto,
    labelled,
    pairs,
    plain_reply,
    trainer,
)
from tests.tiny import tiny_model

WEIGHTS = {"desirable_weight": 0.7, "undesirable_weight": 1.6}


def worse_reference():
    """Overconfident, so that the estimate of the KL is above 0."""
    model = tiny_model()
    model.lm_head.weight.data *= 1.5
    return model.requires_grad_(False)


def test_the_loss_and_its_gradient_follow_the_formula():
    rows, model, reference = labelled(), tiny_model(), worse_reference()
    history = fit(kto(reference=reference, **WEIGHTS), rows, steps=1)

    def log_ratio(prompt, reply):
        return (plain_reply(model, prompt, reply) - plain_reply(reference, prompt, reply)).sum()

    mismatched = [log_ratio(row["prompt"], rows[index - 1]["completion"]) for index, row in enumerate(rows)]
    kl = torch.stack(mismatched).mean().item()
    gaps = [0.1 * (log_ratio(row["prompt"], row["completion"]) - kl) for row in rows]
    losses = [
        0.7 * (1 - gap.sigmoid()) if row["label"] else 1.6 * gap.sigmoid()
        for gap, row in zip(gaps, rows, strict=True)
    ]
    expected = torch.stack(losses).mean()
    assert kl > 1 and history.series("train/kl") == pytest.approx([kl], rel=1e-5)
    assert history.series("train/loss") == pytest.approx([expected.item()], rel=1e-5)
    assert_close_in_norm(history.gradients[0], gradient_of(expected, model), 1e-4)


@pytest.mark.parametrize("loss_type", ["kto", "apo_zero_unpaired"])
def test_three_steps_equal_trls(loss_type, model_folder):
    module = kto(reference=worse_reference(), kl_baseline=loss_type == "kto", **WEIGHTS, **PLAIN_SGD)
    rows = Dataset.from_list(labelled()).shuffle(seed=42)  # As TRL does, before it mismatches replies.
    data = ChatData(rows, batch_size=7, shuffle=False, raw_prompts=True)
    history = fit(module, data, gradient_clip_val=0)
    config = KTOConfig(loss_type=loss_type, max_steps=3, per_device_train_batch_size=7, **WEIGHTS, **SETTINGS)
    gradients, logged = train_peer(
        KTOTrainer, labelled(), model=model_folder, ref_model=worse_reference(), args=config
    )
    assert_same_gradients(history, gradients)
    assert history.series("train/loss") == pytest.approx([each["loss"] for each in logged], rel=1e-4)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_the_first_kl_is_zero(precision):
    history = fit(
        kto(actor=tiny_model("gpt2", resid_pdrop=0.5).train()), labelled(), steps=1, precision=precision
    )
    assert history.series("train/kl") == [0] and history.series("train/loss") == pytest.approx([0.5])


@pytest.mark.parametrize("rows", [labelled, pairs])
def test_it_learns_from_labels_or_from_pairs(rows):
    module, data = kto(lr=2e-3, schedule=Constant()), ChatData(rows(24)[8:], labelled(8), batch_size=8)
    fit(module, data, steps=14)
    [metrics] = trainer().validate(module, data, verbose=False)
    assert (
        metrics["val/accuracy"] == 1
        and metrics["val/desirable_reward"] > 0.5 > -0.5 > metrics["val/undesirable_reward"]
    )


def test_validation_does_not_depend_on_its_batches():
    first, second = (
        trainer().validate(
            kto(reference=worse_reference()),
            ChatData(validation=labelled(), validation_batch_size=size),
            verbose=False,
        )[0]
        for size in (2, 7)
    )
    assert first == pytest.approx(second, rel=1e-5)


def test_a_mismatched_reply_is_cut_to_the_context():
    rows = [
        {"prompt": "p" * 35, "completion": "a", "label": True},
        {"prompt": "p", "completion": "b" * 35, "label": False},
    ]
    assert fit(kto(actor=tiny_model("gpt2", n_positions=60)), rows, steps=1).series("train/kl") == [0]


def test_a_batch_of_one_row_has_no_baseline():
    with pytest.raises(UsageError, match="raise batch_size above 1"):
        fit(kto(), labelled(1))
