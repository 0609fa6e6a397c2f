# litpost fit --config configs/memory/1_joint.yaml
# The encoder and the decoder learn the language, from single interactions.
seed_everything: 0
trainer:
  max_steps: 40
  precision: 32-true
  default_root_dir: runs/memory/joint
model:
  class_path: JointLM
  init_args:
    actor: runs/memory/new
    lr: 1e-3
data:
  train: data/recall/train.jsonl
  validation: data/recall/validation.jsonl
  batch_size: 32
