# English into German, French and Czech on Multi30k's 29,000 image captions, in bf16.
# docs/recipes.md shows how to prepare the data, and docs/performance.md has the scores.
#
#   fsdp-mt train multi30k task.data=DIR

defaults:
  - hydra/job_logging: stdout
  - shared/base
  - model: fsdp_transformer_tiny
  - memory: offload
  - precision: bf16
  - _self_

dataset:
  max_tokens: 1024

model:
  dropout: 0.1

lr_scheduler:
  warmup_updates: 400

optimization:
  lr: [0.003]
  max_update: 20000

checkpoint:
  patience: 5
