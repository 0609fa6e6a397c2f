# litpost fit --config configs/chain/2_reward.yaml
# Learns to prefer the pirate's. It starts from the SFT run's export.
seed_everything: 0
trainer:
  max_epochs: 2
  default_root_dir: runs/chain/reward
model:
  class_path: RewardModeling
  init_args:
    backbone: runs/chain/sft/export
    centering: 0.01
data:
  train: examples/preferences.jsonl
  batch_size: 8
