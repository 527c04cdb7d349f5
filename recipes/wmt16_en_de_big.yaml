# Transformer-big of Ott et al. (2018), "Scaling Neural Machine Translation", with its large
# batches. The settings are for 8 GPUs. docs/recipes.md shows how to prepare the data.
#
#   fsdp-mt train wmt16_en_de_big task.data=DIR

defaults:
  - hydra/job_logging: stdout
  - shared/base
  - model: fsdp_transformer_big
  - memory: shard
  - precision: fp16
  - _self_

task:
  encoder_langtok: null
  decoder_langtok: false
  sampling_method: concat

dataset:
  max_tokens: 3584
  num_workers: 2
  required_batch_size_multiple: 8

model:
  encoder_normalize_before: false
  decoder_normalize_before: false
  dropout: 0.3

lr_scheduler:
  warmup_updates: 4000
  warmup_init_lr: 1e-7

optimization:
  lr: [0.001]
  update_freq: [16]  # 128 micro-batches in an update, on 8 GPUs
  clip_norm: 0.0
  max_update: 30000

checkpoint:
  no_epoch_checkpoints: false
  keep_last_epochs: 10
