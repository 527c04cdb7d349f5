# @package _global_
# What the recipes start from. A recipe's own values win over these.

hydra:
  # Hydra stays where it was started, so that relative paths mean what they say.
  run:
    dir: .
  sweep:
    dir: .
    subdir: .
  output_subdir: null

common:
  user_dir: ${fsdp_mt:user_dir}

task:
  _name: fsdp_translation
  data: ???
  lang_pairs: null  # all that the data has
  encoder_langtok: src
  decoder_langtok: true
  sampling_method: temperature
  sampling_temperature: 1.5

dataset:
  required_batch_size_multiple: 1

model:
  share_all_embeddings: true

criterion:
  _name: fused_label_smoothed_cross_entropy
  label_smoothing: 0.1

optimizer:
  _name: adam
  adam_betas: (0.9, 0.98)

lr_scheduler:
  _name: inverse_sqrt

optimization:
  clip_norm: 1.0

checkpoint:
  no_epoch_checkpoints: true
