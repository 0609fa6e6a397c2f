# litpost fit --config configs/reward.yaml
# Rows hold a pair as for DPO, with an optional `margin`, or one conversation and its `score`.
seed_everything: 0
trainer:
  max_epochs: 1
  default_root_dir: runs/reward
model:
  class_path: RewardModeling
  init_args:
    backbone: HuggingFaceTB/SmolLM2-135M-Instruct
    centering: 0.01
data:
  train: examples/preferences.jsonl
  batch_size: 8
