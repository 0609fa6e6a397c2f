# litpost fit --config configs/dr_grpo.yaml
# Dr. GRPO (arXiv:2503.20783), on the data of grpo_gsm8k.yaml.
seed_everything: 0
trainer:
  max_steps: 100
  default_root_dir: runs/dr_grpo
model:
  class_path: GRPO
  init_args:
    actor: HuggingFaceTB/SmolLM2-135M-Instruct
    graders:
      - class_path: NumericAnswer
        init_args: {column: answer}
    max_new_tokens: 256
    group_size: 8
    advantages: {class_path: GroupRelative, init_args: {scale: false}}
    averaging: FixedLengthMean
data:
  train: gsm8k/train.jsonl
  columns: {prompt: question}
  batch_size: 4
