"""What the base module does for every algorithm."""

from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.plugins import MixedPrecision

from litpost import SFT, ChatData, UsageError
from litpost.data import Demonstration, TokenSequence
from litpost.objectives import Constant, Linear, Term, Unit
from tests.support import (
    PLAIN_SGD,
    assert_close_in_norm,
    assert_runs_agree,
    fit,
    flat,
    grpo,
    plain_log_probs,
    prompts,
    sft,
    trainer,
    uneven_chats,
)
from tests.tiny import tiny_model, tiny_tokenizer, with_vision_tower

RICH_GRPO = {"kl_beta": 0.1, "minibatch_size": 7, "passes": 2, "temperature": 0.8}
ALGORITHMS = {
    "sft": (sft, uneven_chats()),
    "sft-padded": (partial(sft, "lfm2"), uneven_chats()),
    "grpo": (grpo, prompts()),
    "grpo-passes": (partial(grpo, **RICH_GRPO), prompts()),
}
EVERY_ALGORITHM = pytest.mark.parametrize(("build", "rows"), ALGORITHMS.values(), ids=ALGORITHMS)
pytestmark = pytest.mark.filterwarnings("ignore:.*slower padded route")


@EVERY_ALGORITHM
@pytest.mark.parametrize("budget", [1, 70])
def test_the_micro_batch_budget_changes_nothing(build, rows, budget):
    runs = [
        fit(build(micro_batch_tokens=each, **PLAIN_SGD), ChatData(rows, batch_size=4))
        for each in (budget, 10_000)
    ]
    assert_runs_agree(*runs)
    assert all(gradient.norm() > 0 for gradient in runs[0].gradients)


@EVERY_ALGORITHM
def test_activation_checkpointing_changes_nothing(build, rows):
    assert_runs_agree(*(fit(build(activation_checkpointing=on, **PLAIN_SGD), rows) for on in (True, False)))


@pytest.mark.parametrize("checkpointing", [True, False])
def test_layers_are_recomputed_in_every_step_around_rollouts_and_validation(checkpointing):
    model, calls = tiny_model(), []
    model.model.layers[0].input_layernorm.register_forward_hook(
        lambda *_: calls.append(torch.is_grad_enabled())
    )
    module = grpo(actor=model, activation_checkpointing=checkpointing)
    fit(module, ChatData(prompts(), prompts(), batch_size=2), val_check_interval=1, num_sanity_val_steps=1)
    assert sum(calls) == 3 * (2 if checkpointing else 1)


def test_a_bf16_checkpoint_trains_as_far_as_fp32_at_a_small_rate():
    tiny_model().bfloat16().save_pretrained("bf16")
    start = flat(tiny_model().bfloat16().float().parameters())

    def distance(actor, precision):
        module = sft(actor=actor, lr=1e-6, schedule=Constant())
        return float((fit(module, uneven_chats(2), steps=20, precision=precision).weights - start).norm())

    exact = distance(tiny_model().bfloat16().float(), "32-true")
    assert distance("bf16", "bf16-mixed") == pytest.approx(exact, rel=0.05)
    assert distance(tiny_model().bfloat16(), "bf16-mixed") == pytest.approx(exact, rel=0.05)
    with pytest.warns(UserWarning, match="small updates round away"):
        assert distance("bf16", "bf16-true") < exact / 2


@pytest.mark.filterwarnings("ignore:With precision")
def test_pure_bf16_keeps_the_rope_frequencies_exact():
    module = sft()
    fit(module, uneven_chats(2), steps=1, precision="bf16-true")
    assert module.actor.lm_head.weight.dtype == torch.bfloat16
    assert torch.equal(module.actor.model.rotary_emb.inv_freq, tiny_model().model.rotary_emb.inv_freq)


@pytest.mark.filterwarnings("ignore:With precision")
def test_pure_bf16_does_not_outlast_its_run():
    module = sft()
    for precision in ("bf16-true", "bf16-mixed"):
        fit(module, uneven_chats(2), steps=1, precision=precision)
    assert module.actor.dtype == torch.float32


def test_averaging_weights_leaves_the_reference_alone():
    module = grpo(actor=tiny_model().bfloat16(), kl_beta=0.1, lr=1e-2)
    before = flat(module.reference.parameters())
    fit(module, prompts(), callbacks=[WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.9))])
    assert torch.equal(flat(module.reference.parameters()), before)


def test_a_vision_tower_is_left_as_it_is():
    module = sft(actor=with_vision_tower(), lr=1e-2, weight_decay=0.1)
    fit(module, uneven_chats())
    for (name, weight), start in zip(
        module.actor.named_parameters(), with_vision_tower().parameters(), strict=True
    ):
        assert torch.equal(weight, start) != ("language_model" in name or "lm_head" in name)


def test_resuming_with_another_rate_is_refused():
    fit(module := sft(lr=1e-2), uneven_chats(), steps=1)
    module.trainer.save_checkpoint("one.ckpt")
    with pytest.raises(UsageError, match=r"lr: was 0\.01, is now"):
        fit(sft(lr=1e-5), uneven_chats(), ckpt_path="one.ckpt")


class EachUnit(SFT):
    """An item is a row and a shorter copy of it. One term counts sequences and the other items."""

    def encode(self, row, chat):
        whole = super().encode(row, chat)
        return Demonstration([*whole.sequences, *whole.truncated(whole.length - 2).sequences])

    def loss(self, pack):
        totals = pack.sum_per_sequence(self.policy.log_probs(pack))
        return [
            Term(-totals.sum(), Unit.SEQUENCES),
            Term((totals[::2] - totals[1::2]).square().sum(), Unit.ITEMS),
        ]


@pytest.mark.parametrize("budget", [1, 10_000])
def test_each_term_is_divided_by_its_own_unit(budget):
    module = EachUnit(tiny_model(), tokenizer=tiny_tokenizer(), micro_batch_tokens=budget)
    history, model = fit(module, uneven_chats(), steps=1), tiny_model()
    sequences = [each for row in uneven_chats() for each in module.encode(row, module.chat).sequences]
    totals = torch.stack([plain_log_probs(model, each).sum() for each in sequences])
    loss = (totals[::2] - totals[1::2]).square().mean() - totals.mean()
    assert history.series("train/loss") == pytest.approx([loss.item()], rel=1e-5)
    assert_close_in_norm(
        history.gradients[0], flat(torch.autograd.grad(loss, list(model.parameters()))), 1e-5
    )


def test_in_mixed_precision_every_weight_gets_a_gradient_after_a_rollout():
    class Check(L.Callback):
        updates = 0

        def on_before_optimizer_step(self, trainer, module, optimizer):
            self.updates += 1
            assert all(
                weight.grad.dtype == torch.float32 and weight.grad.any()
                for weight in module.actor.parameters()
            )

    fit(grpo(**RICH_GRPO), prompts(), steps=2, precision="bf16-mixed", callbacks=[check := Check()])
    assert check.updates == 2 * 2 * 3


def test_in_mixed_precision_each_update_sees_the_one_before():
    histories = [
        fit(grpo(passes=2, lr=lr, schedule=Constant()), prompts(), steps=1, precision="bf16-mixed")
        for lr in (0, 1e-2)
    ]
    assert torch.equal(*histories[0].gradients)
    assert not torch.allclose(*histories[1].gradients, atol=1e-3)


@pytest.mark.parametrize("assign", [False, True])
def test_generate_sees_weights_that_were_changed_by_hand(assign):
    module = sft()
    fit(module, uneven_chats(), steps=1, precision="bf16-mixed")
    before = module.generate(["Hello"], max_new_tokens=8)
    module.actor.load_state_dict(tiny_model(seed=1).state_dict(), assign=assign)
    assert module.generate(["Hello"], max_new_tokens=8) != before


@pytest.mark.parametrize("optimizer", [{}, PLAIN_SGD], ids=["fused", "plain"])
def test_fp16_gradients_are_unscaled_before_they_are_measured(optimizer):
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256.0))
    scaled = fit(sft(micro_batch_tokens=60, **optimizer), uneven_chats(), steps=2, plugins=[plugin])
    exact = fit(sft(**optimizer), uneven_chats(), steps=2)
    assert scaled.series("train/grad_norm") == pytest.approx(exact.series("train/grad_norm"), rel=0.01)


def test_a_step_is_a_batch_however_many_updates_it_holds():
    checkpoints = ModelCheckpoint("saved", every_n_train_steps=2, save_top_k=-1, filename="{step}")
    module = grpo(**RICH_GRPO, lr=1e-3, schedule=Linear(warmup=0, floor=0))
    history = fit(module, prompts(), steps=4, callbacks=[checkpoints], enable_checkpointing=True)
    assert (module.global_step, len(history.gradients)) == (4, 4 * 2 * 3)
    assert history.series("train/lr") == pytest.approx([1e-3, 0.75e-3, 0.5e-3, 0.25e-3])
    saved = torch.load("saved/step=4.ckpt", weights_only=True)
    assert saved["global_step"] == 4 and all(key.startswith("actor.") for key in saved["state_dict"])


@pytest.mark.parametrize("name", ["sft", "grpo-passes"])
@pytest.mark.parametrize("stop", [2, 3])
def test_resuming_from_a_stock_checkpoint_gives_the_same_weights(name, stop):
    build, rows = ALGORITHMS[name]
    saving = [ModelCheckpoint("saved", every_n_train_steps=1, save_top_k=-1, filename="{step}")]
    unbroken = fit(build(lr=1e-3), ChatData(rows, batch_size=3), 5, saving, enable_checkpointing=True)
    resumed = fit(build(lr=1e-3), ChatData(rows, batch_size=3), 5, ckpt_path=f"saved/step={stop}.ckpt")
    assert len(resumed.metrics) == 5 - stop
    assert torch.equal(resumed.weights, unbroken.weights)


@pytest.mark.parametrize(("setting", "limit"), [(None, 1.0), (0.25, 0.25), (0, None)])
def test_gradients_are_clipped_and_their_norm_is_logged_first(setting, limit):
    history = fit(sft(**PLAIN_SGD), uneven_chats(), steps=1, gradient_clip_val=setting)
    [gradient] = history.gradients
    assert history.series("train/grad_norm") == pytest.approx([float(gradient.norm())], rel=1e-5)
    assert gradient.norm() > 1
    clipped = gradient * limit / gradient.norm() if limit else gradient
    assert_close_in_norm(flat(tiny_model().parameters()) - history.weights, 0.1 * clipped, 1e-4)


def test_the_default_optimizer_is_fused_adamw_that_spares_norms():
    module = sft(weight_decay=0.1)
    fit(module, uneven_chats(), steps=1)
    [optimizer] = module.trainer.optimizers
    assert type(optimizer) is torch.optim.AdamW and optimizer.defaults["fused"]
    decays = {
        weight.ndim: group["weight_decay"] for group in optimizer.param_groups for weight in group["params"]
    }
    assert decays == {2: 0.1, 1: 0.0}


class BreaksInStepOne(SFT):
    def loss(self, pack):
        [term] = super().loss(pack)
        return [Term(term.total * (torch.nan if self.global_step == 1 else 1), Unit.TOKENS)]


def test_gradients_that_are_not_finite_never_reach_the_weights():
    after_one = fit(sft(**PLAIN_SGD), uneven_chats(), steps=1).weights
    module = BreaksInStepOne(tiny_model(), tokenizer=tiny_tokenizer(), **PLAIN_SGD)
    with pytest.raises(UsageError, match=r"step 1 are not finite.*skip_nonfinite_gradients"):
        fit(module, uneven_chats())
    assert torch.equal(flat(module.actor.parameters()), after_one)

    module = BreaksInStepOne(
        tiny_model(), tokenizer=tiny_tokenizer(), skip_nonfinite_gradients=True, **PLAIN_SGD
    )
    with pytest.warns(UserWarning, match="Skipped an update in step 1"):
        history = fit(module, uneven_chats())
    assert history.series("train/skipped_updates") == [0, 1, 0]
    assert torch.equal(history.weights, fit(sft(**PLAIN_SGD), uneven_chats(), steps=2).weights)


class KeepsRowsWithoutTargets(SFT):
    def encode(self, row, chat):
        [sequence] = super().encode(row, chat).sequences
        return Demonstration([TokenSequence(sequence.ids, sequence.trained & row["keep"])])


def test_micro_batches_without_targets_leave_everything_finite():
    rows = [row | {"keep": index == 0} for index, row in enumerate(uneven_chats(4))]
    module = KeepsRowsWithoutTargets(
        tiny_model(), tokenizer=tiny_tokenizer(), micro_batch_tokens=1, **PLAIN_SGD
    )
    history = fit(module, ChatData(rows, batch_size=2, shuffle=False), steps=2)
    alone = fit(sft(**PLAIN_SGD), rows[:1], steps=1)
    assert history.series("train/loss") == [*alone.series("train/loss"), 0]
    assert torch.equal(history.weights, alone.weights)


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({}, {"accumulate_grad_batches": 2}, "batch_size"),
        ({}, {"precision": "64-true"}, "precision must be one of"),
        ({}, {"gradient_clip_val": -1}, "must not be negative"),
        ({}, {"val_check_interval": 2}, "no validation data"),
        ({}, {"overfit_batches": 1}, "overfit_batches cannot apply"),
        ({}, {"max_epochs": -1, "max_steps": -1}, "needs the length of the run"),
        ({"optimizer": partial(torch.optim.SGD, lr=0.5)}, {}, "the module's lr"),
        ({"optimizer": torch.optim.SGD, "weight_decay": 0.1}, {}, "weight_decay cannot apply"),
        ({"micro_batch_tokens": 0}, {}, "micro_batch_tokens must be"),
    ],
)
def test_settings_that_cannot_apply_are_refused(options, settings, message):
    with pytest.raises(UsageError, match=message):
        trainer(**{"max_steps": 1} | settings).fit(sft(**options), ChatData(uneven_chats()))
