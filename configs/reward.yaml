# litpost fit --config configs/reward.yaml
# The second stage of sft.yaml, reward.yaml, ppo.yaml. It starts from the first SFT run's export.
seed_everything: 0
trainer:
  max_epochs: 1
  default_root_dir: runs/reward
model:
  class_path: RewardModeling
  init_args:
    backbone: runs/sft/version_0/export
    centering: 0.01
data:
  train: examples/preferences.jsonl
  batch_size: 8
