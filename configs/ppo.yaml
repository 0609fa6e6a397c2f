# litpost fit --config configs/ppo.yaml
# The last stage of sft.yaml, reward.yaml, ppo.yaml. It starts from the first export of each.
seed_everything: 0
trainer:
  max_steps: 20
  default_root_dir: runs/ppo
model:
  class_path: PPO
  init_args:
    actor: runs/sft/version_0/export
    critic: runs/reward/version_0/export
    graders:
      - class_path: RewardModel
        init_args: {model: runs/reward/version_0/export}
    max_new_tokens: 32
    overlong: {class_path: Overlong, init_args: {penalty: 1}}
    lr: 1e-5
    kl_beta: 0.05
data:
  train: examples/preferences.jsonl
  batch_size: 16
