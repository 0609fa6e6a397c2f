# litpost fit --config configs/grpo_gsm8k.yaml
# The data is grade_school_math/data/train.jsonl in https://github.com/openai/grade-school-math
seed_everything: 0
trainer:
  max_steps: 100
  default_root_dir: runs/gsm8k
model:
  class_path: GRPO
  init_args:
    actor: HuggingFaceTB/SmolLM2-135M-Instruct
    group_size: 8
    max_new_tokens: 256
    graders:
      - class_path: NumericAnswer
        init_args: {column: answer}
data:
  train: gsm8k/train.jsonl
  columns: {prompt: question}
  batch_size: 4
