# litpost fit --config configs/chain/1_sft.yaml
# Learns short answers, half of them in a pirate's voice.
seed_everything: 0
trainer:
  max_epochs: 4
  default_root_dir: runs/chain/sft
model:
  class_path: SFT
  init_args:
    actor: HuggingFaceTB/SmolLM2-135M-Instruct
    lr: 2e-4
data:
  train: examples/preferences.jsonl
  batch_size: 8
