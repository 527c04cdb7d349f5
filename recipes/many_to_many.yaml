# Hundreds of directions on GPUs, from the stream, in rows. The settings are a start for 8 GPUs, and
# have not been tuned. docs/stream.md shows how to weight the corpora.
#
#   fsdp-mt train many_to_many task.data=DIR

defaults:
  - hydra/job_logging: stdout
  - shared/base
  - model: fsdp_transformer_big
  - memory: shard
  - precision: bf16
  - _self_

task:
  loader: stream
  sampling_temperature: 5
  max_source_positions: 256
  max_target_positions: 256

fsdp:
  row_width: 128

dataset:
  max_tokens: 16384
  num_workers: 2
  skip_invalid_size_inputs_valid_test: true

model:
  dropout: 0.1

lr_scheduler:
  warmup_updates: 4000

optimization:
  lr: [0.0007]
  update_freq: [4]
  max_update: 200000

checkpoint:
  save_interval_updates: 5000
  keep_interval_updates: 3
