# litpost fit --config configs/kto.yaml
# Rows hold `prompt`, `completion` and `label`, or a pair as for DPO.
seed_everything: 0
trainer:
  max_epochs: 1
  default_root_dir: runs/kto
model:
  class_path: KTO
  init_args:
    actor: HuggingFaceTB/SmolLM2-135M-Instruct
    beta: 0.1
data:
  train: examples/preferences.jsonl
  batch_size: 8
