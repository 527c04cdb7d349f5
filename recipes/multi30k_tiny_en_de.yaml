# Transformer-Tiny of Wu et al. (2021), "Good for Misconceived Reasons", on Multi30k's lower-cased,
# tokenized English and German. docs/recipes.md has the data steps.
#
#   fsdp-mt train multi30k_tiny_en_de task.data=DIR

defaults:
  - hydra/job_logging: stdout

hydra:
  run:
    dir: .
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
  lang_pairs: null

dataset:
  max_tokens: 8192
  required_batch_size_multiple: 1

model:
  _name: fsdp_transformer_tiny
  share_all_embeddings: true
  checkpoint_activations: true
  dropout: 0.3

criterion:
  _name: fused_label_smoothed_cross_entropy
  label_smoothing: 0.1

optimizer:
  _name: cpu_adam
  adam_betas: (0.9, 0.98)

lr_scheduler:
  _name: inverse_sqrt
  warmup_updates: 2000
  warmup_init_lr: 1e-7

optimization:
  lr: [0.005]
  max_update: 8000

checkpoint:
  keep_last_epochs: 10
