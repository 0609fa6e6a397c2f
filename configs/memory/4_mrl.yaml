# litpost fit --config configs/memory/4_mrl.yaml
# From rewards alone, it learns to keep its memory over two follow-ups, and then over three.
seed_everything: 0
trainer:
  val_check_interval: 20
  precision: 32-true
  default_root_dir: runs/memory/mrl
  callbacks:
    - class_path: Evaluate
    - class_path: GenerateSamples
model:
  class_path: MRL
  init_args:
    actor: runs/memory/aware/export
    graders:
      - class_path: ExactMatch
        init_args: {column: recall}
    max_new_tokens: 3
    lr: 1e-4
    passes: 2
    ablations: true
    stages:
      - name: two
        interactions: 2
        epochs: 1
        callbacks:
          - class_path: StopEarly
            init_args: {target: 0.98}
      - name: three
        interactions: 3
        epochs: 1
        callbacks:
          - class_path: StopEarly
            init_args: {target: 0.99}
data:
  train: data/recall/train.jsonl
  validation: data/recall/validation.jsonl
  batch_size: 32
  validation_batch_size: 512
