# litpost fit --config configs/cispo.yaml
# CISPO (arXiv:2506.13585), on the data of grpo_gsm8k.yaml.
seed_everything: 0
trainer:
  max_steps: 100
  default_root_dir: runs/cispo
model:
  class_path: GRPO
  init_args:
    actor: HuggingFaceTB/SmolLM2-135M-Instruct
    graders:
      - class_path: NumericAnswer
        init_args: {column: answer}
    max_new_tokens: 256
    group_size: 8
    minibatch_size: 8
    policy_loss: {class_path: CISPO, init_args: {max_ratio: 5}}
data:
  train: gsm8k/train.jsonl
  columns: {prompt: question}
  batch_size: 4
