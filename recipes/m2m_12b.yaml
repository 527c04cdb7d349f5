# The dense 12B model of Fan et al. (2021), "Beyond English-Centric Multilingual Machine
# Translation". The settings are for 64 GPUs of 40 GB. docs/recipes.md shows how to prepare the data.
#
#   fsdp-mt plan m2m_12b --vocab-size 128112 --ranks 64 --device-memory 40
#   fsdp-mt train m2m_12b task.data=DIR

defaults:
  - hydra/job_logging: stdout
  - shared/base
  - model: fsdp_transformer_m2m_12b
  - memory: recompute
  - precision: bf16
  - _self_

distributed_training:
  use_sharded_state: true
  fp32_reduce_scatter: true

task:
  sampling_temperature: 5

dataset:
  max_tokens: 4096
  num_workers: 2
  skip_invalid_size_inputs_valid_test: true

model:
  dropout: 0.1

lr_scheduler:
  warmup_updates: 4000

optimization:
  lr: [0.0002]
  update_freq: [4]  # up to a million tokens in an update, on 64 GPUs
  max_update: 200000

checkpoint:
  save_interval_updates: 2000
  keep_interval_updates: 5
