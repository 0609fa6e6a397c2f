import math
import os
from pathlib import Path

import pytest
import torch
from torch.nn.functional import logsigmoid
from trl import DPOConfig, DPOTrainer
from trl.experimental.cpo import CPOTrainer
from trl.experimental.orpo import ORPOTrainer

from litpost import ChatData, UsageError
from litpost.objectives import IPO, ORPO, APODown, APOZero, Constant, Hinge, Replies, Robust, Sigmoid, SimPO
from tests.peer import SETTINGS, assert_same_gradients, train_peer
from tests.support import PLAIN_SGD, assert_close_in_norm, dpo, fit, gradient_of, pairs, plain_reply, trainer
from tests.tiny import tiny_model, tiny_tokenizer

BETA = 0.05


def log_odds(log_probs):
    chance = log_probs.mean().exp()
    return (chance / (1 - chance)).log()


# Of each token's log-ratio to the reference, or its log-probability where there is none.
FORMULAS = {
    "sigmoid": (Sigmoid(), lambda a, b: -logsigmoid(BETA * (a.sum() - b.sum()))),
    "smoothed": (
        Sigmoid(0.2),
        lambda a, b: torch.nn.functional.binary_cross_entropy_with_logits(
            BETA * (a.sum() - b.sum()), torch.tensor(0.8)
        ),
    ),
    "robust": (
        Robust(0.2),
        lambda a, b: (
            (0.2 * logsigmoid(BETA * (b.sum() - a.sum())) - 0.8 * logsigmoid(BETA * (a.sum() - b.sum())))
            / 0.6
        ),
    ),
    "hinge": (Hinge(), lambda a, b: (1 - BETA * (a.sum() - b.sum())).clamp(min=0)),
    "ipo": (IPO(), lambda a, b: (a.mean() - b.mean() - 1 / (2 * BETA)) ** 2),
    "apo_zero": (APOZero(), lambda a, b: 1 - (BETA * a.sum()).sigmoid() + (BETA * b.sum()).sigmoid()),
    "apo_down": (
        APODown(),
        lambda a, b: (BETA * a.sum()).sigmoid() + 1 - (BETA * (a.sum() - b.sum())).sigmoid(),
    ),
    "simpo": (SimPO(0.3), lambda a, b: -logsigmoid(BETA * (a.mean() - b.mean()) - 0.3)),
    "orpo": (ORPO(), lambda a, b: -BETA * logsigmoid(log_odds(a) - log_odds(b))),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_the_loss_and_its_gradient_follow_the_formula(name):
    loss, formula = FORMULAS[name]
    reference = tiny_model(seed=1).requires_grad_(False) if loss.needs_reference else None
    module = dpo(
        preference_loss=loss, beta=BETA, sft_weight=0.01, reference=reference, micro_batch_tokens=100
    )
    history, model = fit(module, pairs(), steps=1), tiny_model()

    def log_ratios(row, side):
        return plain_reply(model, row["prompt"], row[side]) - (
            plain_reply(reference, row["prompt"], row[side]) if reference else 0
        )

    expected = torch.stack(
        [formula(log_ratios(row, "chosen"), log_ratios(row, "rejected")) for row in pairs()]
    ).mean()
    expected -= 0.01 * torch.cat([plain_reply(model, row["prompt"], row["chosen"]) for row in pairs()]).mean()
    assert history.series("train/loss") == pytest.approx([expected.item()], rel=1e-5)
    assert_close_in_norm(history.gradients[0], gradient_of(expected, model), 1e-4)


@pytest.mark.parametrize("name", ["sigmoid", "robust", "hinge", "ipo", "apo_zero", "apo_down"])
def test_three_steps_equal_trls(name, model_folder):
    loss, _ = FORMULAS[name]
    module = dpo(preference_loss=loss, beta=BETA, sft_weight=0.1, **PLAIN_SGD | {"lr": 0.01})
    history = fit(module, ChatData(pairs(), batch_size=7, raw_prompts=True), gradient_clip_val=0)
    config = DPOConfig(
        loss_type=[name, "sft"],
        loss_weights=[1, 0.1],
        beta=BETA,
        label_smoothing=getattr(loss, "label_smoothing", 0),
        max_steps=3,
        per_device_train_batch_size=7,
        **SETTINGS | {"learning_rate": 0.01},
    )
    gradients, logged = train_peer(DPOTrainer, pairs(), model=model_folder, args=config)
    assert_same_gradients(history, gradients)
    assert history.series("train/loss") == pytest.approx([each["loss"] for each in logged], rel=1e-4)


def test_the_reference_free_losses_equal_trls():
    class Peer:
        beta, simpo_gamma, label_smoothing, alpha, loss_type = 2.0, 0.5, 0.0, 0.0, "simpo"
        accelerator = torch.zeros(())  # Only its device is read.

    torch.manual_seed(0)
    replies = Replies(-20 * torch.rand(9, 2), torch.randint(1, 30, (9, 2)))
    means = (replies.log_ratios / replies.lengths).T
    for ours, theirs in (
        (SimPO(), CPOTrainer.cpo_loss(Peer, *means)[0]),
        (ORPO(), -ORPOTrainer.odds_ratio_loss(Peer, *means)[0]),
    ):
        torch.testing.assert_close(ours(ours.rewards(replies, 2.0), 2.0), theirs)


def test_orpo_is_finite_for_a_reply_that_the_model_is_sure_of():
    log_probs = torch.tensor([[0.0, -3.0], [-3.0, 0.0]], requires_grad=True)
    losses = ORPO()(ORPO().rewards(Replies(log_probs, torch.ones(2, 2)), 0.1), 0.1)
    assert losses.isfinite().all() and torch.autograd.grad(losses.sum(), log_probs)[0].isfinite().all()


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize(
    "options",
    [{}, {"reference_cache": "cache"}, {"lora": {"lora_dropout": 0.5, "init_lora_weights": False}}],
    ids=["copy", "cached", "lora"],
)
@pytest.mark.filterwarnings("ignore:lora_dropout is off")
def test_with_dropout_in_the_config_the_first_loss_is_ln_2(precision, options):
    actor = tiny_model("gpt2", resid_pdrop=0.5, attn_pdrop=0.5, embd_pdrop=0.5).train()
    history = fit(
        dpo(actor=actor, micro_batch_tokens=100, **options),
        ChatData(pairs(), batch_size=4),
        steps=1,
        precision=precision,
    )
    assert history.series("train/margin") == [0] and history.series("train/accuracy") == [0.5]
    assert history.series("train/loss") == pytest.approx([math.log(2)], abs=1e-7)


@pytest.mark.parametrize("name", FORMULAS)
def test_it_learns(name):
    module = dpo(
        preference_loss=FORMULAS[name][0],
        lr=2e-3,
        schedule=Constant(),
    )
    data = ChatData(pairs(24)[8:], pairs(8), batch_size=8)
    [before] = trainer().validate(module, data, verbose=False)
    fit(module, data, steps=20)
    [after] = trainer().validate(module, data, verbose=False)
    assert after["val/loss"] < before["val/loss"] and after["val/margin"] > before["val/margin"] + 0.1
    if name == "apo_down":  # It lowers both replies, so a long chosen one can fall behind a short rival.
        assert after["val/rejected_reward"] < after["val/chosen_reward"] < 0 and after["val/accuracy"] > 0.8
    else:
        assert after["val/accuracy"] == 1


def test_a_pairs_prompt_is_computed_once():
    module, seen = dpo(preference_loss=SimPO()), []
    module.actor.model.embed_tokens.register_forward_hook(
        lambda _, inputs, __: seen.append(inputs[0].numel())
    )
    fit(module, [{"prompt": "p" * 200, "chosen": "yes", "rejected": "no"}], steps=1)
    assert seen[-1] == len(module.chat.prompt("p" * 200)) + len("yes") + len("no")


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_identical_replies_teach_nothing(precision):
    rows = [row | {"rejected": row["chosen"]} for row in pairs()]
    history = fit(dpo(reference=tiny_model(seed=1)), rows, steps=1, precision=precision)
    assert history.series("train/loss") == pytest.approx([math.log(2)]) and not history.gradients[0].any()


def test_an_empty_reply_is_its_terminator():
    history = fit(dpo(), [{"prompt": "Hi", "chosen": "Hello", "rejected": ""}], steps=1)
    assert history.series("train/rejected_log_prob") == pytest.approx(
        [plain_reply(tiny_model(), "Hi", "").item()]
    )


class TestReferenceCache:
    def run(self, rows=None, steps=5, precision="32-true", **options):
        module = dpo(**{"reference_cache": "cache"} | PLAIN_SGD | options)
        data = ChatData(rows or pairs(), pairs(9)[7:], batch_size=3)
        return fit(module, data, steps=steps, precision=precision)

    def test_it_changes_no_result_and_a_second_run_only_reads_it(self):
        live, first = self.run(reference_cache=None), self.run()
        [path] = Path("cache").iterdir()
        os.utime(path, (0, 0))
        assert torch.equal(self.run().weights, first.weights) and path.stat().st_mtime == 0
        torch.testing.assert_close(first.weights, live.weights, atol=1e-5, rtol=0)
        assert first.metrics[-1]["val/loss"] == pytest.approx(live.metrics[-1]["val/loss"], rel=1e-4)

    def test_other_rows_weights_or_precision_never_read_a_stale_value(self):
        self.run(steps=1)
        others = [row | {"chosen": row["chosen"] + "!"} for row in pairs()]
        for options in (
            {"rows": others},
            {"actor": tiny_model(seed=2)},
            {"precision": "bf16-mixed"},
            {"actor": tiny_model(rms_norm_eps=0.1)},
        ):
            assert self.run(**options).series("train/margin")[0] == 0

    def test_a_damaged_file_is_computed_again(self):
        first = self.run()
        [path] = Path("cache").iterdir()
        path.write_bytes(path.read_bytes()[:-9])
        with pytest.warns(UserWarning, match="damaged"):
            assert torch.equal(self.run().weights, first.weights)

    def test_a_resumed_run_measures_the_starting_actor(self):
        unbroken, first = self.run(), trainer(max_steps=2)
        first.fit(dpo(reference_cache="lost", **PLAIN_SGD), ChatData(pairs(), batch_size=3))
        first.save_checkpoint("two.ckpt")
        resumed = fit(
            dpo(reference_cache="new", **PLAIN_SGD), ChatData(pairs(), batch_size=3), 5, ckpt_path="two.ckpt"
        )
        assert torch.equal(resumed.weights, unbroken.weights)


def test_a_reference_with_another_tokenizer_is_refused():
    tiny_model().save_pretrained("other")
    tiny_tokenizer(controls=["<b>", "<a>"]).save_pretrained("other")
    with pytest.raises(UsageError, match="token 260 is '<b>' in its tokenizer and '<a>' in the actor's"):
        dpo(reference="other", tokenizer=tiny_tokenizer(controls=["<a>", "<b>"]))
    with pytest.raises(UsageError, match="its vocabulary has 300 tokens and the actor's 260"):
        dpo(reference=tiny_model(vocab_size=300))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beta": 0}, "beta must be above 0"),
        ({"preference_loss": IPO}, r"not a class: write IPO\(\)"),
        ({"preference_loss": "ipo"}, "must be a PreferenceLoss object"),
        ({"reference_cache": False}, "the name of a folder"),
        ({"sft_weight": -1}, "sft_weight must be"),
        ({"dropout": True}, "dropout cannot apply"),
        ({"preference_loss": SimPO(), "reference": "other"}, "reference cannot apply: SimPO has none"),
        ({"preference_loss": ORPO(), "reference_cache": "cache"}, "reference_cache cannot apply"),
    ],
)
def test_options_that_cannot_apply_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        dpo(**options)
