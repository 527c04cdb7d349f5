# The 6-layer many-to-many baseline of Zhang et al. (2020), "Improving Massively Multilingual Neural
# Machine Translation and Zero-Shot Translation". The settings are for one GPU.
# docs/recipes.md shows how to prepare the data.
#
#   fsdp-mt train opus100 task.data=DIR

defaults:
  - hydra/job_logging: stdout
  - shared/base
  - model: fsdp_transformer_base
  - memory: shard
  - precision: fp16
  - _self_

task:
  encoder_langtok: tgt  # the source starts with the target language's token
  decoder_langtok: false
  sampling_method: concat

dataset:
  max_tokens: 5000
  num_workers: 2
  skip_invalid_size_inputs_valid_test: true

model:
  encoder_normalize_before: false
  decoder_normalize_before: false
  dropout: 0.1
  attention_dropout: 0.1
  activation_dropout: 0.1

lr_scheduler:
  warmup_updates: 4000

optimization:
  lr: [0.0007]  # (512 * 4000) ** -0.5, the peak of the original Transformer's schedule
  update_freq: [5]
  clip_norm: 0.0
  max_update: 500000

checkpoint:
  save_interval_updates: 5000
  keep_interval_updates: 5
