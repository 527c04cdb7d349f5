# A multilingual Transformer-big with 30 + 30 layers. Its memory savers are those of fairseq issue
# 3353, with which stock fairseq fails in the backward pass. docs/recipes.md says which data to use.
#
#   fsdp-mt train deep_30l task.data=DIR

defaults:
  - hydra/job_logging: stdout
  - shared/base
  - model: fsdp_transformer_big
  - memory: offload
  - precision: fp16
  - _self_

distributed_training:
  no_reshard_after_forward: true
  use_sharded_state: true

task:
  sampling_temperature: 5

dataset:
  max_tokens: 2048
  num_workers: 2
  skip_invalid_size_inputs_valid_test: true

model:
  encoder_layers: 30
  decoder_layers: 30
  layernorm_embedding: true
  dropout: 0.3
  attention_dropout: 0.1

criterion:
  label_smoothing: 0.2

lr_scheduler:
  warmup_updates: 4000

optimization:
  lr: [0.0005]
  update_freq: [4]
  max_update: 100000

checkpoint:
  save_interval_updates: 5000
  keep_interval_updates: 1
  keep_best_checkpoints: 2
  patience: 10
