# A small model with every memory saver on, for trying a corpus or a machine in minutes.
#
#   fsdp-mt train tiny task.data=DIR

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
  ddp_backend: fully_sharded
  cpu_offload: true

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
  checkpoint_activations: true
  dropout: 0.1

criterion:
  _name: fused_label_smoothed_cross_entropy
  label_smoothing: 0.1

optimizer:
  _name: cpu_adam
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
