seed_everything: 0
trainer:
  accelerator: cpu
  strategy: fsdp2
  devices: '2'
  num_nodes: 1
  precision: 32-true
  logger: false
  callbacks: null
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 3
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: 1
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: litpost.DPO
  init_args:
    actor: base
    beta: null
    preference_loss: null
    sft_weight: null
    reference: null
    reference_cache: null
    lr: 0.01
    schedule:
      class_path: litpost.objectives.Constant
      init_args:
        warmup: 0.0
    weight_decay: 0.0
    optimizer: null
    skip_nonfinite_gradients: false
    tokenizer: null
    lora:
      r: 2
    micro_batch_tokens: null
    activation_checkpointing: false
    dropout: false
    tune_allocator: true
data:
  train: rows.jsonl
  validation: null
  columns: null
  batch_size: 3
  max_length: null
  shuffle: true
  chat_template_kwargs: null
  raw_prompts: false
  bad_rows: error
  long_rows: error
  validation_batch_size: 64
