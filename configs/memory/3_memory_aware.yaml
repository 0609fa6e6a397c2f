# litpost fit --config configs/memory/3_memory_aware.yaml
# The whole model learns to answer one follow-up from its memory.
seed_everything: 0
trainer:
  max_steps: 300
  precision: 32-true
  default_root_dir: runs/memory/aware
model:
  class_path: MemoryAware
  init_args:
    actor: runs/memory/pretrained/export
    interactions: 1
    lr: 1e-3
data:
  train: data/recall/train.jsonl
  validation: data/recall/validation.jsonl
  batch_size: 32
