# python -m litpost.environments.sql data/sql
# litpost fit --config configs/sql/1_sft.yaml
# Learns the actions from the oracle's transcripts. Without this, no episode would earn a reward.
seed_everything: 0
trainer:
  max_epochs: 1
  default_root_dir: runs/sql/sft
model:
  class_path: SFT
  init_args:
    actor: HuggingFaceTB/SmolLM2-135M-Instruct
    lr: 2e-4
data:
  train: data/sql/demonstrations.jsonl
  batch_size: 8
