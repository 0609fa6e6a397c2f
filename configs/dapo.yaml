# litpost fit --config configs/dapo.yaml
# DAPO (arXiv:2503.14476), on the data of grpo_gsm8k.yaml.
seed_everything: 0
trainer:
  max_steps: 100
  default_root_dir: runs/dapo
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
    policy_loss:
      class_path: ClippedSurrogate
      init_args: {epsilon: 0.2, epsilon_high: 0.28}
    averaging: TokenMean
    resampling_rounds: 4
    overlong:
      class_path: Overlong
      init_args: {penalty: 1, ramp: 50, train_truncated: false}
data:
  train: gsm8k/train.jsonl
  columns: {prompt: question}
  batch_size: 4
