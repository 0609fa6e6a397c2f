# litpost fit --config configs/gspo.yaml
# GSPO (arXiv:2507.18071), on the data of grpo_gsm8k.yaml.
seed_everything: 0
trainer:
  max_steps: 100
  default_root_dir: runs/gspo
model:
  class_path: GSPO
  init_args:
    actor: HuggingFaceTB/SmolLM2-135M-Instruct
    graders:
      - class_path: NumericAnswer
        init_args: {column: answer}
    max_new_tokens: 256
    group_size: 8
    minibatch_size: 8 # With one update in a step, every ratio is 1.
data:
  train: gsm8k/train.jsonl
  columns: {prompt: question}
  batch_size: 4
