# litpost fit --config configs/sql/2_env_grpo.yaml
# litpost evaluate --config configs/sql/2_env_grpo.yaml random runs/sql/sft/export runs/sql/agent/export
seed_everything: 0
trainer:
  max_steps: 50
  check_val_every_n_epoch: null
  val_check_interval: 25
  default_root_dir: runs/sql/agent
model:
  class_path: EnvGRPO
  init_args:
    actor: runs/sql/sft/export
    environment:
      class_path: SQLEnvironment
      init_args: {databases: data/sql/database, budget: 5}
    group_size: 8
    max_new_tokens: 64
    lr: 2e-5
data:
  train: data/sql/train.jsonl
  validation: data/sql/validation.jsonl
  batch_size: 8
