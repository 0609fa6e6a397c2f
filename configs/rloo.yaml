# litpost fit --config configs/rloo.yaml
# RLOO (arXiv:2402.14740), on the data of grpo_gsm8k.yaml.
seed_everything: 0
trainer:
  max_steps: 100
  default_root_dir: runs/rloo
model:
  class_path: GRPO
  init_args:
    actor: HuggingFaceTB/SmolLM2-135M-Instruct
    graders:
      - class_path: NumericAnswer
        init_args: {column: answer}
    max_new_tokens: 256
    group_size: 4
    advantages: LeaveOneOut
    policy_loss:
      class_path: SequenceSurrogate
      init_args: {epsilon: 0.2, length_normalised: false}
    kl_beta: 0.05
    kl_in_reward: true
data:
  train: gsm8k/train.jsonl
  columns: {prompt: question}
  batch_size: 4
