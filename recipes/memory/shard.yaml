# @package _global_
# Weights, gradients and Adam's state are sharded over the ranks.

distributed_training:
  ddp_backend: fully_sharded
  cpu_offload: false
  pipeline_model_parallel: false

model:
  checkpoint_activations: false

optimizer:
  _name: adam
