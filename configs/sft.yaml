# litpost fit --config configs/sft.yaml --data.train chats.jsonl
# Rows hold `messages`, or `prompt` and `completion`, or `text`.
seed_everything: 0
trainer:
  max_epochs: 1
  default_root_dir: runs/sft
model:
  class_path: SFT
  init_args:
    actor: HuggingFaceTB/SmolLM2-135M-Instruct
    lr: 2e-5
data:
  train: examples/chats.jsonl
  batch_size: 16
