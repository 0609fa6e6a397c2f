# litpost fit --config configs/sft_lora.yaml
# Writes the merged model to export/ and the adapter to adapter/.
seed_everything: 0
trainer:
  max_epochs: 1
  default_root_dir: runs/sft_lora
model:
  class_path: SFT
  init_args:
    actor: HuggingFaceTB/SmolLM2-135M-Instruct
    lora: {r: 16, lora_alpha: 32, target_modules: all-linear}
    lr: 2e-4
data:
  train: examples/chats.jsonl
  batch_size: 16
