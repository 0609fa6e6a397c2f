import filecmp
import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM

from litpost.hardware import default_precision
from tests.runs import contents
from tests.tiny import tiny_model

ROOT = Path(__file__).parents[2]


def in_a_process(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=300)


def scalars(folder):
    events = EventAccumulator(f"{folder}/logs").Reload()
    return {tag: [event.value for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def test_fit_trains_one_epoch_logs_and_exports(litpost, sft_arguments, capsys):
    litpost("fit", *sft_arguments, "--data.validation=rows.jsonl")
    logged = scalars("runs/exp_001")
    for name in ("loss", "grad_norm", "lr", "tokens_per_second"):
        assert len(logged[f"train/{name}"]) == 3
    assert len(logged["val/loss"]) == 1 and logged["val/loss"][0] < logged["train/loss"][0]
    shown = capsys.readouterr().out
    assert "loss=" in shown and "tokens/s=" in shown and "exp_001/export" in shown
    exported = AutoModelForCausalLM.from_pretrained("runs/exp_001/export")
    assert not torch.equal(exported.lm_head.weight, tiny_model().lm_head.weight)
    assert (
        yaml.safe_load(Path("runs/exp_001/config.yaml").read_text())["trainer"]["precision"]
        == default_precision()
    )


def shown_metric(capsys, name):
    return float(re.findall(rf"{name}\W+([\d.]+)", capsys.readouterr().out)[-1])


def test_the_saved_config_repeats_the_run_and_validates_its_export(litpost, sft_arguments, capsys):
    litpost("fit", *sft_arguments, "--data.validation=rows.jsonl", "--trainer.max_steps=2")
    litpost("fit", "--config", "runs/exp_001/config.yaml", "--trainer.default_root_dir=null")
    first, second = scalars("runs/exp_001"), scalars("runs/exp_002")
    assert first["train/loss"] == second["train/loss"]
    litpost("validate", "--config", "runs/exp_001/config.yaml", "--model.actor=runs/exp_001/export")
    assert [shown_metric(capsys, "val/loss")] == pytest.approx(first["val/loss"])


def test_a_resumed_runs_config_does_not_bring_back_the_old_weights(litpost, sft_arguments, capsys):
    litpost("fit", *sft_arguments, "--data.validation=rows.jsonl", "--trainer.max_steps=2")
    resume = ["--ckpt_path=runs/exp_001/checkpoints/step_000002.ckpt", "--trainer.default_root_dir=more"]
    litpost("fit", "--config", "runs/exp_001/config.yaml", *resume, "--trainer.max_steps=7")
    litpost("validate", "--config", "more/config.yaml", "--model.actor=more/export")
    first, resumed = scalars("runs/exp_001"), scalars("more")
    assert len(resumed["train/loss"]) == 5
    assert [shown_metric(capsys, "val/loss")] == pytest.approx(resumed["val/loss"][-1:])
    assert resumed["val/loss"][-1:] != first["val/loss"]


def test_a_failed_run_continues_from_its_checkpoint_and_logs_each_step_once(litpost, config):
    Path("flaky.py").write_text(
        "from pathlib import Path\n"
        "def grade(completions, trainer_state):\n"
        "    return [1 / (trainer_state.global_step != 3 or Path('mended').exists())] * len(completions)\n"
    )
    saving = ["--trainer.callbacks+=RunCheckpoint", "--trainer.callbacks.every_n_train_steps=2"]
    command = ["fit", "--config", config, "--model.graders+=flaky.grade", "--trainer.max_steps=5", *saving]
    with pytest.raises(SystemExit, match="grade raised ZeroDivisionError"):
        litpost(*command)
    assert [path.name for path in Path("out/checkpoints").iterdir()] == ["step_000002.ckpt"]
    Path("mended").touch()
    time.sleep(1)  # Event files are ordered by their second.
    litpost(*command)
    assert [event.step for event in EventAccumulator("out/logs").Reload().Scalars("train/loss")] == [
        *range(1, 6)
    ]


def test_a_finished_run_changes_nothing_until_it_is_given_more_steps(litpost, config, caplog):
    litpost("fit", "--config", config)
    before = contents("out")
    litpost("fit", "--config", config)
    assert "The run in out finished at step 2" in caplog.text
    with pytest.raises(SystemExit, match="group_size: was 3, is now 4"):
        litpost("fit", "--config", config, "--model.group_size=4", "--trainer.max_steps=3")
    with pytest.raises(SystemExit, match="cannot continue with enable_checkpointing: false"):
        litpost("fit", "--config", config, "--trainer.enable_checkpointing=false")
    assert contents("out") == before
    litpost("fit", "--config", config, "--trainer.max_steps=3")
    assert json.loads(Path("out/export/training.json").read_text())["step"] == 3
    assert yaml.safe_load(Path("out/config.yaml").read_text())["trainer"]["max_steps"] == 3


def test_a_run_that_was_killed_before_its_export_writes_it_next_time(litpost, config):
    litpost("fit", "--config", config)
    Path("out/export").rename("first")
    litpost("fit", "--config", config)
    assert filecmp.cmp("first/model.safetensors", "out/export/model.safetensors", shallow=False)


def test_a_runs_config_continues_the_run_that_it_lies_in(litpost, config):
    litpost("fit", "--config", config)
    shutil.copytree("out", "copy")
    before = contents("out")
    litpost("fit", "--config", "copy/config.yaml", "--trainer.max_steps=3")
    assert contents("out") == before and Path("copy/checkpoints/step_000003.ckpt").exists()


def test_a_failed_start_leaves_no_folder(litpost, sft_arguments):
    with pytest.raises(SystemExit, match="accumulate_grad_batches"):
        litpost("fit", *sft_arguments, "--trainer.accumulate_grad_batches=2")
    assert list(Path().glob("runs/*")) == []


def test_a_key_reaches_no_file_of_the_run(litpost, config):
    Path("judges.py").write_text(
        "from litpost.graders import ExactMatch\n"
        "class Judge(ExactMatch):\n"
        "    def __init__(self, api_key: str): super().__init__()\n"
    )
    litpost("fit", "--config", config, "--model.graders+=judges.Judge", "--model.graders.api_key=hush-123")
    assert "judges.Judge" in Path("out/config.yaml").read_text()
    assert not any(b"hush-123" in path.read_bytes() for path in Path("out").rglob("*") if path.is_file())
    with pytest.raises(SystemExit, match="Give it again"):
        litpost("fit", "--config", "out/config.yaml")


def test_a_validation_interval_may_span_epochs(litpost, sft_arguments):
    litpost(
        "fit",
        *sft_arguments,
        "--data.validation=rows.jsonl",
        "--trainer.max_steps=9",
        "--trainer.val_check_interval=4",
    )
    assert len(scalars("runs/exp_001")["val/loss"]) == 3  # After steps 4 and 8, and at the end.


def test_grpo_takes_a_function_an_optimizer_and_a_schedule_by_name(litpost, config, capsys):
    Path("my_graders.py").write_text(
        "def length(completions, **_):\n    return [len(each) for each in completions]\n"
    )
    parts = [
        "--model.optimizer=SGD",
        "--model.optimizer.momentum=0.9",
        "--model.schedule=Linear",
        "--model.schedule.warmup=2",
    ]
    litpost("fit", "--config", config, "--model.graders+=my_graders.length", "--model.lr=0.5", *parts)
    logged = scalars("out")
    assert logged["train/lr"] == [0.25, 0.5]
    assert all(logged["train/reward/length"]) and len(logged["train/reward/NumericAnswer"]) == 2
    assert "reward=" in capsys.readouterr().out
    [checkpoint] = Path("out/checkpoints").iterdir()
    assert torch.load(checkpoint)["optimizer_states"][0]["param_groups"][0]["momentum"] == 0.9


def test_a_finished_runs_model_is_never_overwritten(litpost, config):
    litpost("fit", "--config", config)
    shutil.rmtree("out/checkpoints")
    before = contents("out/export")
    with pytest.raises(SystemExit, match="holds the export of a finished run"):
        litpost("fit", "--config", config, "--model.lr=0.1")
    assert contents("out/export") == before


def test_an_export_is_not_validated_against_itself(litpost, model_folder, capsys):
    data = [f"--data.{split}={ROOT / 'examples/preferences.jsonl'}" for split in ("train", "validation")]
    litpost("fit", "--model=DPO", f"--model.actor={model_folder}", "--model.lr=1e-3", *data)
    again = ["validate", "--config=runs/exp_001/config.yaml", "--model.actor=runs/exp_001/export"]
    with pytest.raises(SystemExit, match="compared with itself"):
        litpost(*again)
    [margin] = scalars("runs/exp_001")["val/margin"]
    litpost(*again, f"--model.reference={model_folder}")
    assert shown_metric(capsys, "val/margin") == pytest.approx(margin) and margin > 0.1
    litpost(*again[:2], "--ckpt_path=runs/exp_001/checkpoints/step_000004.ckpt")
    assert shown_metric(capsys, "val/margin") == pytest.approx(margin)


def test_the_manuals_new_algorithm_runs_from_a_config(litpost, config):
    page = (ROOT / "docs/new-algorithm.md").read_text(encoding="utf-8")
    Path("best_of_n.py").write_text(page.split("```")[1].removeprefix("python"))
    config.write_text(
        config.read_text().replace("GRPO", "best_of_n.BestOfN").replace("group_size", "samples")
    )
    litpost("fit", "--config", config)
    assert len(scalars("out")["train/best_reward"]) == 2


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("configs/*.yaml")))
def test_shipped_configs_run(name, litpost, config, model_folder):
    path = ROOT / f"configs/{name}.yaml"
    settings = yaml.safe_load(path.read_text())
    shipped = ROOT / settings["data"]["train"]
    data = (
        [f"--data.train={shipped}"]
        if shipped.exists()
        else ["--data.train=rows.jsonl", "--model.max_new_tokens=50"]
    )
    role = "backbone" if name == "reward" else "actor"
    litpost("fit", "--config", path, f"--model.{role}={model_folder}", "--trainer.max_steps=1", *data)
    folder = Path(settings["trainer"]["default_root_dir"])
    assert len(scalars(folder)["train/loss"]) == 1
    assert (folder / "adapter/adapter_config.json").exists() == ("lora" in name)


def test_each_stage_of_the_shipped_chain_starts_from_the_last_ones_export(litpost, model_folder):
    Path("examples").symlink_to(ROOT / "examples")
    first, second, third = sorted(ROOT.glob("configs/chain/*.yaml"))
    litpost("fit", "--config", first, f"--model.actor={model_folder}", "--model.lr=1e-2")
    litpost("fit", "--config", second)
    litpost("fit", "--config", third, "--trainer.max_steps=4")
    tuned, scorer, final = (
        load_file(f"runs/chain/{name}/export/model.safetensors")["model.embed_tokens.weight"]
        for name in ("sft", "reward", "ppo")
    )
    saved = torch.load("runs/chain/ppo/checkpoints/step_000004.ckpt")["state_dict"]
    # Each stage moves the weights less than the one before, so distances show where it started.
    assert (tuned - tiny_model().model.embed_tokens.weight).abs().max() > 5e-3
    assert 2e-4 < (scorer - tuned).abs().max() < 1e-3
    assert 0 < (final - tuned).abs().max() < 1e-4
    assert 0 < (saved["critic.embed_tokens.weight"] - scorer).abs().max() < 1e-4
    assert len(scalars("runs/chain/ppo")["train/reward/RewardModel"]) == 4


@pytest.mark.parametrize(("option", "rank"), [("true", 16), ("{r: 2}", 2)])
def test_an_adapter_is_trained_and_continued(option, rank, litpost, sft_arguments):
    litpost("fit", *sft_arguments, f"--model.lora={option}")
    litpost("fit", *sft_arguments, "--model.lora=runs/exp_001/adapter")
    litpost("fit", *sft_arguments, "--model.actor=runs/exp_002/adapter")
    first, second, third = (scalars(f"runs/exp_00{number}")["train/loss"][0] for number in (1, 2, 3))
    assert first > second > third
    assert json.loads(Path("runs/exp_003/adapter/adapter_config.json").read_text())["r"] == rank


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("train: rows", "train: missing", "The train file missing.jsonl does not exist."),
        ("train: rows", "train: broken", "broken.jsonl, line 2: it is not valid JSON"),
        ("prompt: question", "prompt: query", "no column 'query'"),
        ("column: answer", "column: result", "NumericAnswer needs the column 'result'"),
        ("actor: ", "actor: ./missing # ", "Cannot load the actor './missing'"),
        ("group_size", "group_sise", "no option 'group_sise'. Did you mean 'group_size'?"),
        ("max_steps", "max_step", "no option 'trainer.max_step'. Did you mean 'max_steps'?"),
        ("{column:", "{colum:", "In model.graders: There is no option 'colum'"),
        ("data:", "trainer: {max_epochs: 2}\ndata:", "grpo.yaml, line 12: 'trainer' is given twice."),
        ("init_args: {column: answer}", "column: answer", "line 11: 'column' is beside class_path"),
        ("batch_size: 2", "batch_size: [2", "grpo.yaml is not valid YAML"),
        ("max_steps: 2", "precision: fp16", "'16-mixed', 'bf16-true', 'bf16-mixed'"),
        ("data:", "seed_everything: -1\ndata:", "seed_everything must be"),
        ("data:", "ckpt_path: rows.jsonl\ndata:", "rows.jsonl is cut short, damaged, or not a checkpoint"),
        ("root_dir: out", "root_dir: 's3://bucket/run'", "s3://bucket/run is a URL"),
        ("root_dir: out", "root_dir: rows.jsonl", "The run folder rows.jsonl is a file"),
        ("group_size: 3", "optimizer: {class_path: AdamW, init_args: {lr: 1e-3}}", "no option 'lr'"),
        ("group_size: 3", "learning_rate: 1", "Did you mean 'lr'?"),
        ("group_size: 3", "policy_loss: cispo", "Did you mean 'CISPO'?"),
        ("group_size: 3", "policy_loss: {epsilon: 0.1}", "one of CISPO, ClippedSurrogate"),
        ("GRPO", "GRP", "no class 'GRP'. Did you mean 'GRPO'?"),
        ("group_size: 3", "group_size: many", "In model.group_size: Expected a value of type int"),
        ("group_size: 3", "group_size: 1", "group_size must be at least 2"),
        ("max_steps: 2", "accumulate_grad_batches: 2", "Set ChatData's batch_size"),
        ("train: rows.jsonl", 'train: "\\e[2J"', "No file matches the train pattern \\x1b[2J."),
    ],
)
def test_a_mistake_ends_in_one_line_before_training(old, new, message, litpost, config):
    Path("broken.jsonl").write_text('{"question": "a", "answer": 1}\n{"question": \n')
    config.write_text(config.read_text().replace(old, new))
    with pytest.raises(SystemExit) as stopped:
        litpost("fit", "--config", config)
    assert message in stopped.value.code and "\n" not in stopped.value.code
    assert not Path("out").exists()


def test_a_mistake_exits_non_zero_without_a_traceback(config):
    result = in_a_process("-m", "litpost", "fit", "--config", config, "--data.columns={prompt: query}")
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stderr.count("litpost: error:") == 1


def test_help_does_not_import_torch():
    result = in_a_process("-X", "importtime", "-m", "litpost", "--help")
    assert result.returncode == 0 and "validate" in result.stdout
    assert "litpost.cli" in result.stderr and "torch" not in result.stderr
