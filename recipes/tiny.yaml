# A small model for trying a corpus or a machine in minutes. It trains with FSDP, recomputation and
# offloaded Adam.
#
#   fsdp-mt train tiny task.data=DIR

defaults:
  - hydra/job_logging: stdout
  - shared/base
  - model: fsdp_transformer_tiny
  - memory: offload
  - precision: fp32
  - _self_

dataset:
  max_tokens: 1024
  num_workers: 0

model:
  dropout: 0.1

lr_scheduler:
  warmup_updates: 200

optimization:
  lr: [0.003]
  max_update: 2000
