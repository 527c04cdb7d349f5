# English into German, French and Czech on Multi30k's 29,000 image captions, in bf16.
# docs/guide.md has the data steps, and docs/performance.md the scores.
#
#   fsdp-mt train multi30k task.data=DIR

defaults:
  - hydra/job_logging: stdout

hydra:
  run:
    dir: .  # so that relative paths mean what they say
  output_subdir: null

common:
  user_dir: ${fsdp_mt:user_dir}
  bf16: true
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
  warmup_updates: 400

optimization:
  lr: [0.003]
  clip_norm: 1.0
  max_update: 20000

checkpoint:
  no_epoch_checkpoints: true
  patience: 5
