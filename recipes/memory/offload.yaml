# @package _global_
# Sharded and recomputed, with master weights, gradients and Adam on the host.

distributed_training:
  ddp_backend: fully_sharded
  cpu_offload: true
  pipeline_model_parallel: false

model:
  checkpoint_activations: true

optimizer:
  _name: cpu_adam
