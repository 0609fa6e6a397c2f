import json
from pathlib import Path

import pytest

CONFIG = """
trainer: {{max_steps: 2, default_root_dir: out, accelerator: cpu}}
model:
  class_path: GRPO
  init_args:
    actor: {actor}
    group_size: 3
    max_new_tokens: 6
    graders:
      - class_path: NumericAnswer
        init_args: {{column: answer}}
data:
  train: rows.jsonl
  columns: {{prompt: question}}
  batch_size: 2
"""


@pytest.fixture
def config(model_folder):
    rows = [{"question": f"What is {index}?", "answer": f"#### {index}"} for index in range(6)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("grpo.yaml").write_text(CONFIG.format(actor=model_folder))
    return Path("grpo.yaml")


@pytest.fixture
def sft_arguments(config, model_folder):
    data = [
        "--data.train=rows.jsonl",
        "--data.columns={prompt: question, completion: answer}",
        "--data.batch_size=2",
    ]
    return ["--model=SFT", f"--model.actor={model_folder}", "--model.lr=1e-2", "--trainer.devices=1", *data]
