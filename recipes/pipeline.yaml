# The small model of `tiny` as a pipeline of two stages, on two GPUs or on the CPU.
#
#   fsdp-mt train pipeline task.data=DIR

defaults:
  - hydra/job_logging: stdout

hydra:
  run:
    dir: .  # so that relative paths mean what they say
  output_subdir: null

common:
  user_dir: ${fsdp_mt:user_dir}
  log_format: simple
  log_interval: 100

distributed_training:
  pipeline_model_parallel: true
  pipeline_devices: "0,1"  # one for each stage
  pipeline_balance: null  # chosen by cost
  pipeline_chunks: 4
  pipeline_checkpoint: except_last

task:
  _name: fsdp_translation
  data: ???
  lang_pairs: null  # all that the data has
  encoder_langtok: src
  decoder_langtok: true
  sampling_method: temperature
  sampling_temperature: 1.5

dataset:
  max_tokens: 1024
  required_batch_size_multiple: 1
  num_workers: 0

model:
  _name: fsdp_transformer_tiny
  share_all_embeddings: true
  dropout: 0.1

criterion:
  _name: fused_label_smoothed_cross_entropy
  label_smoothing: 0.1

optimizer:
  _name: adam
  adam_betas: (0.9, 0.98)

lr_scheduler:
  _name: inverse_sqrt
  warmup_updates: 200

optimization:
  lr: [0.003]
  clip_norm: 1.0
  max_update: 2000

checkpoint:
  no_epoch_checkpoints: true
