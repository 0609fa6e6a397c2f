# litpost fit --config configs/chain/3_ppo.yaml
# Makes the pirate's the usual voice. It starts from the export of each stage before it.
seed_everything: 0
trainer:
  max_steps: 16
  default_root_dir: runs/chain/ppo
model:
  class_path: PPO
  init_args:
    actor: runs/chain/sft/export
    critic: runs/chain/reward/export
    graders:
      - class_path: RewardModel
        init_args: {model: runs/chain/reward/export}
    max_new_tokens: 16
    overlong: {class_path: Overlong, init_args: {penalty: 1}}
    lr: 2e-5
    kl_beta: 0.05
data:
  train: examples/preferences.jsonl
  batch_size: 16
