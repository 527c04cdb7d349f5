# @package _global_
# As offload, with each layer's inputs on the host too, and checkpoints that are never gathered.

distributed_training:
  ddp_backend: fully_sharded
  cpu_offload: true
  pipeline_model_parallel: false
  use_sharded_state: true

model:
  checkpoint_activations: true
  offload_activations: true

optimizer:
  _name: cpu_adam
