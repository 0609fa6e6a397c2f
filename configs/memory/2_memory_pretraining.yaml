# litpost fit --config configs/memory/2_memory_pretraining.yaml
# Memory attention learns to keep what the encoder read.
seed_everything: 0
trainer:
  max_steps: 40
  precision: 32-true
  default_root_dir: runs/memory/pretrained
model:
  class_path: MemoryPretraining
  init_args:
    actor: runs/memory/joint/export
    lr: 1e-3
data:
  train: data/recall/train.jsonl
  validation: data/recall/validation.jsonl
  batch_size: 32
