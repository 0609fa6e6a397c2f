import json
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy

from litpost import MRL, ChatData, ReactiveModel, RunStopped, Stage, UsageError, history
from litpost.callbacks import (
    Evaluate,
    ExportModel,
    GenerateSamples,
    RolloutLog,
    RunCheckpoint,
    StopEarly,
    TokenCounter,
)
from litpost.checkpoints.blueprint import export_checkpoint
from litpost.models.reactive import ReactiveCritic
from litpost.objectives import Linear
from litpost.tracking import CSV
from tests.algorithms.memory.test_supervised import KINDS
from tests.processes import on_ranks
from tests.reactive import build, mrl, reactive_model, recall_rows, uneven_rows
from tests.runs import contents, exit_after, names_in
from tests.support import PLAIN_SGD, assert_runs_agree, fit, flat, low_ids

MEMORY, CROSS, REST = "memory", "cross_attention", "rest"


class Diary(L.Callback):
    def __init__(self):
        self.entries = []

    def on_stage_start(self, trainer, module):
        self.entries.append(f"start {trainer.global_step}")

    def on_episodes(self, trainer, module, episodes):
        self.entries.append(f"{len(episodes)}x{len(episodes[0].turns)}" + "v" * trainer.validating)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.entries.append("update")

    def on_stage_end(self, trainer, module):
        self.entries.append(f"end {trainer.global_step}")


def test_each_stage_has_its_own_rows_settings_callbacks_and_metrics():
    first, second = Diary(), Diary()
    one = {
        "interactions": 1,
        "epochs": 2,
        "callbacks": [first],
        "graders": [lambda completions: [2.0] * len(completions)],
    }
    two = {
        "name": "long",
        "epochs": 1,
        "train": recall_rows(2),
        "validation": recall_rows(1),
        "passes": 2,
        "lr": 0.02,
    }
    module = mrl(one, two | {"callbacks": [second]}, lr=0.01, memory_lr=0.005, schedule=Linear(0, 0))
    fit(module, ChatData(recall_rows(4), recall_rows(2), batch_size=3), -1, logger=CSV(), log_every_n_steps=1)
    assert first.entries == ["start 0", *["3x1", "update", "1x1", "update", "2x1v"] * 2, "end 4"]
    assert second.entries == ["start 4", "2x3", "update", "update", "1x3v", "end 5"]
    frame = history(".")
    assert frame["train/stage"].tolist() == [1, 1, 1, 1, 2]
    assert frame["train/lr"].tolist() == pytest.approx([0.01, 0.0075, 0.005, 0.0025, 0.02])
    assert frame["train/memory_lr"].tolist() == pytest.approx([0.005, 0.00375, 0.0025, 0.00125, 0.005])
    assert frame["train/stages/stage_1/reward"].dropna().to_dict() == dict.fromkeys(range(1, 5), 2)
    assert frame["val/stages/long/reward"].dropna().to_dict() == {5: frame["val/reward"][5]}
    assert {int(each["step"]) for each in module.trainer.optimizers[0].state.values()} == {
        2
    }  # New rates, new state.


def test_a_stage_needs_no_settings():
    assert len(fit(build(MRL, max_new_tokens=2, stages=[Stage()]), recall_rows(2), -1).gradients) == 5 * 10


class Changes(L.Callback):
    """For each step, the parts that changed, with their rates. Weight decay moves all that is not frozen."""

    def __init__(self):
        self.steps = []

    def on_train_batch_start(self, trainer, module, *_):
        self.before = {name: each.detach().clone() for name, each in module.actor.named_parameters()}

    def on_train_batch_end(self, trainer, module, *_):
        moved = {}
        for name, each in module.actor.named_parameters():
            part = MEMORY if name.startswith("memory.") else CROSS if ".reader." in name else REST
            if each.ndim > 1 or not name.startswith(("encoder.head", "encoder.transform")):
                moved.setdefault(part, set()).add(not torch.equal(each, self.before[name]))
        assert all(len(each) == 1 for each in moved.values())
        rates = {part: module.step_metrics["lr" if part == REST else f"{part}_lr"] for part in moved}
        self.steps.append({part: rate for part, rate in rates.items() if moved[part] == {True}})


BOTH, ALL = {MEMORY: 0.02, CROSS: 0.02}, {MEMORY: 0.02, CROSS: 0.02, REST: 0.01}
UNFREEZING = [
    (0, [ALL]),
    (2, [BOTH, BOTH, ALL]),
    ([1, 2, 3, 4], [BOTH, {MEMORY: 0.02}, {CROSS: 0.02}, BOTH, ALL]),
    (
        [(0, 0.003), (1, 0.004), (2, 0.005), 3],
        [BOTH | {CROSS: 0.003}, BOTH | {MEMORY: 0.004}, BOTH | {REST: 0.005}, ALL],
    ),
    (lambda epoch: [[REST], {CROSS: 0.006}, []][epoch], [{REST: 0.01}, {CROSS: 0.006}, {}]),
]


def unfreezing(**settings):
    found = []
    for unfreeze, expected in UNFREEZING:
        stage, actor = (
            {"unfreeze": unfreeze, "epochs": len(expected)},
            reactive_model(encoder_reads_memory=True),
        )
        fit(
            mrl(stage, actor=actor, lr=0.01, memory_lr=0.02, weight_decay=0.1),
            uneven_rows(),
            -1,
            [changes := Changes()],
            **settings,
        )
        found.append([{part: round(rate, 6) for part, rate in step.items()} for step in changes.steps])
    return found


def test_each_phase_changes_exactly_the_parts_that_it_names():
    assert unfreezing() == [expected for _, expected in UNFREEZING]


class Rewards(L.Callback):
    def __init__(self, values):
        self.values = values

    def on_validation_epoch_end(self, trainer, module):
        module._means["val"]._sums["reward"] = (self.values[trainer.global_step - 1], 1)


@pytest.mark.parametrize("is_shared", [False, True])
def test_early_stopping_ends_a_stage_and_its_best_and_last_models_are_kept_whole(is_shared):
    """The second stage's rewards are all below the first's."""
    stages = [{"epochs": 9, "callbacks": [] if is_shared else [StopEarly(patience=2)]} for _ in range(2)]
    weights, rewards = [], Rewards([5, 6, 6, 5, 1, 2, 3, 3, 3, 9])

    class Weights(L.Callback):
        def on_validation_end(self, trainer, module):
            weights.append(
                (flat(module.actor.state_dict().values()), flat(module.critic.state_dict().values()))
            )

    callbacks = [rewards, Weights(), *[StopEarly(patience=2)] * is_shared]
    found = fit(mrl(*stages), ChatData(uneven_rows(), uneven_rows(2)), -1, callbacks)
    assert found.series("train/stage") == [1] * 4 + [2] * 5
    for folder, step in (
        ("stage_1/best", 2),
        ("stage_1/final", 4),
        ("stage_2/best", 7),
        ("stage_2/final", 9),
    ):
        saved = ReactiveModel.load(f"stages/{folder}"), ReactiveCritic.load(f"stages/{folder}/critic")
        assert all(
            torch.equal(flat(each.state_dict().values()), kept)
            for each, kept in zip(saved, weights[step - 1], strict=True)
        )


def test_a_training_metric_ends_a_stage_with_no_validation():
    stop = StopEarly("train/reward", target=-1, every_n_train_steps=2)
    assert fit(mrl({"callbacks": [stop]}, {"epochs": 1}), uneven_rows(), -1).series("train/stage") == [
        1,
        1,
        2,
    ]
    assert names_in("stages/stage_1") == ["final"]


def test_monitors_wait_for_their_stage_and_lightning_sees_the_true_rates():
    name = "val/stages/stage_2/reward"
    callbacks = [
        RunCheckpoint(monitor=name),
        ExportModel(monitor=name),
        StopEarly("val/stages/stage_1/reward", patience=1, min_delta=9),
        LearningRateMonitor("step"),
    ]
    module, data = (
        mrl({"epochs": 9, "lr": 0.01}, {"epochs": 4, "lr": 0.002}),
        ChatData(uneven_rows(), uneven_rows(), validation_batch_size=2),
    )
    found = fit(
        module,
        data,
        -1,
        callbacks,
        enable_checkpointing=True,
        default_root_dir="run",
        logger=CSV(),
        log_every_n_steps=1,
        limit_val_batches=1,
    )
    assert found.series("train/stage") == [1, 1, 2, 2, 2, 2] and len(module.trajectories["val"]) == 2 * 3
    best = history("run")[name].idxmax()
    assert names_in("run/checkpoints/best") == [f"step_{best:06}.ckpt"]
    assert json.loads(Path("run/exports/best/training.json").read_text())["step"] == best
    assert history("run")["lr-AdamW/pg1"].dropna().tolist() == found.series("train/lr")


def curriculum(folder, callbacks=(), options=None, saver=None, steps=-1, **settings):
    """Stages of 4 (cut short from 6), 4 and 2 steps, with every kind of state."""
    stages = [
        {"epochs": 3, "interactions": 1, "callbacks": [StopEarly(patience=1, min_delta=9)]},
        {
            "epochs": 2,
            "reset_probability": 0.5,
            "unfreeze": 1,
            "lr": 0.02,
            "callbacks": [RolloutLog(console=False)],
        },
        {"epochs": 1, "strategy": "long_range", "graders": [low_ids, low_ids], "lr": 0.02},
    ]
    options = {"actor": reactive_model(memory_norm="running"), "passes": 2, "ablations": True} | (
        options or {}
    )
    watchers = [
        saver or RunCheckpoint(),
        Evaluate(),
        GenerateSamples(),
        TokenCounter(),
        ExportModel(),
        *callbacks,
    ]
    data = ChatData(uneven_rows(), uneven_rows(3), batch_size=3)
    settings |= {
        "enable_checkpointing": True,
        "default_root_dir": folder,
        "logger": CSV(),
        "log_every_n_steps": 1,
    }
    return fit(mrl(*stages, **options), data, steps, watchers, **settings)


def broken_and_unbroken(stops, **settings):
    for step in stops:
        with pytest.raises(RunStopped):
            curriculum("broken", [exit_after(step)], **settings)
    return curriculum("broken", **settings).weights, curriculum("unbroken", **settings).weights


def models_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*.safetensors")}


def test_a_resume_is_exact_within_a_stage_and_across_a_boundary():
    assert torch.equal(*broken_and_unbroken(range(1, 10)))
    found, expected = (
        history(each).filter(regex="^(?!.*second)").sort_index(axis=1) for each in ("broken", "unbroken")
    )
    assert (
        found["train/stage"].dropna().tolist() == [1] * 4 + [2] * 4 + [3] * 2
        and found["train/inherited"].max() > 0
    )
    assert found.equals(expected) and models_in("broken") == models_in("unbroken")
    before = contents("broken")
    assert curriculum("broken").metrics == [] and contents("broken") == before
    export_checkpoint("broken/checkpoints/step_000010.ckpt", "again")
    assert (
        Path("again/model.safetensors").read_bytes() == Path("broken/export/model.safetensors").read_bytes()
    )
    assert "from litpost import ReactiveModel" in Path("again/README.md").read_text()


def test_a_run_cut_by_max_steps_goes_on_from_a_stages_end():
    for steps in (4, 6, 8):
        curriculum("cut", steps=steps)
        assert Path("cut/stages/stage_2/final/critic").exists() == (steps > 4)
    assert torch.equal(curriculum("cut").weights, curriculum("whole").weights)


def test_lightnings_own_checkpoint_at_a_stages_last_step_resumes_in_the_next():
    def run(**settings):
        saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=2, save_top_k=-1)
        return fit(
            mrl({"epochs": 2}, {"epochs": 2, "lr": 0.1}),
            uneven_rows(),
            -1,
            [saver],
            enable_checkpointing=True,
            **settings,
        )

    assert torch.equal(run().weights, run(ckpt_path="saved/step=2.ckpt").weights)


def test_a_resume_names_a_changed_stage_and_changed_rows():
    def run(**stage):
        fit(
            mrl(stage), uneven_rows(), 1, [RunCheckpoint()], enable_checkpointing=True, default_root_dir="run"
        )

    run()
    with pytest.raises(
        UsageError, match=r"stages.0.interactions: was 3, is now 2\n  data.train of stage_1: changed"
    ):
        run(interactions=2, train=uneven_rows(4))


def on_one_or_two(**settings):
    runs = {
        name: fit(
            kind(reactive_model(memory_norm="running"), **PLAIN_SGD),
            ChatData(uneven_rows(), uneven_rows(3), batch_size=4),
            **settings,
        )
        for name, kind in KINDS.items()
    }
    return runs | {
        "mrl": curriculum(f"sgd{len(settings)}", options=PLAIN_SGD | {"minibatch_size": 2}, **settings)
    }


def on_two():
    ranks = {"devices": 2, "strategy": "ddp"}
    found = on_one_or_two(**ranks), unfreezing(**ranks), broken_and_unbroken((4, 6), **ranks)
    with pytest.raises(UsageError, match="cannot be sharded"):
        fit(mrl(), uneven_rows(), devices=2, strategy=ModelParallelStrategy())
    return found


def test_two_ranks_train_unfreeze_and_resume_as_one_does():
    expected = on_one_or_two()
    for runs, changes, (resumed, unbroken) in on_ranks(2, on_two):
        for name, found in runs.items():
            assert_runs_agree(found, expected[name])
        assert changes == [each for _, each in UNFREEZING] and torch.equal(resumed, unbroken)


@pytest.mark.parametrize(
    ("stages", "settings", "message"),
    [
        ([{"unfreeze": [1, 2, 3]}], {}, "unfreeze must be an epoch"),
        ([{"unfreeze": [4, 3, 2, 1]}], {}, "rising epochs"),
        ([{"unfreeze": lambda epoch: ["encoder"]}], {}, "some of rest, memory, cross_attention"),
        ([{"unfreeze": lambda epoch: {"memory": -1}}], {}, "rate for memory must be"),
        ([{"callbacks": [EarlyStopping("val/reward")]}], {}, "Use StopEarly"),
        ([{}], {"min_steps": 2}, "cannot apply to a curriculum"),
        ([{"name": "../up"}], {}, "only letters"),
        ([{"name": "a"}, {"name": "a"}], {}, "the same name"),
        ([{"callbacks": [RunCheckpoint()]}], {}, "RunCheckpoint cannot apply to one stage"),
        ([{"validation": recall_rows(1)}], {}, "set data.validation too"),
        ([{}], {"max_epochs": 3}, "each stage has its own epochs"),
    ],
)
def test_mistakes_are_named(stages, settings, message):
    with pytest.raises(UsageError, match=message):
        fit(mrl(*stages), uneven_rows(), **settings)


@pytest.mark.parametrize("part", [CROSS, MEMORY])
def test_a_running_norm_moves_only_with_the_memory(part):
    module = mrl({"unfreeze": lambda epoch: [part], "epochs": 1}, actor=reactive_model(memory_norm="running"))
    fit(module, uneven_rows(), -1)
    averages = flat(each for name, each in module.actor.named_buffers() if name.endswith(".rms"))
    assert bool((averages != 1).any()) == (part == MEMORY)
