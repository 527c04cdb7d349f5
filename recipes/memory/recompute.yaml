# @package _global_
# Sharded, and each layer is recomputed in backward.

distributed_training:
  ddp_backend: fully_sharded
  cpu_offload: false
  pipeline_model_parallel: false

model:
  checkpoint_activations: true

optimizer:
  _name: adam
