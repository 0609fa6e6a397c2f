# litpost fit --config configs/dpo.yaml
# Rows hold `chosen` and `rejected`, and `prompt` unless those start with it.
seed_everything: 0
trainer:
  max_epochs: 1
  default_root_dir: runs/dpo
model:
  class_path: DPO
  init_args:
    actor: HuggingFaceTB/SmolLM2-135M-Instruct
    preference_loss: Sigmoid
data:
  train: examples/preferences.jsonl
  batch_size: 8
