# Transformer-Tiny of Wu et al. (2021), "Good for Misconceived Reasons", on Multi30k's lower-cased,
# tokenized English and German. docs/recipes.md shows how to prepare the data, and
# docs/performance.md has the score.
#
#   fsdp-mt train multi30k_tiny_en_de task.data=DIR

defaults:
  - hydra/job_logging: stdout
  - shared/base
  - model: fsdp_transformer_tiny
  - memory: offload
  - precision: bf16
  - _self_

task:
  encoder_langtok: null
  decoder_langtok: false

dataset:
  max_tokens: 8192  # for one rank; with two ranks, set 4096

model:
  dropout: 0.3

lr_scheduler:
  warmup_updates: 2000
  warmup_init_lr: 1e-7

optimization:
  lr: [0.005]
  clip_norm: 0
  max_update: 8000

checkpoint:
  no_epoch_checkpoints: false
  keep_last_epochs: 10
