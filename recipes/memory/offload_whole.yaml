# @package _global_
# Recomputed, with master weights and Adam sharded on the host. The whole 16-bit weights and their
# gradients stay on the device, so each crosses the bus and the network once an update.

distributed_training:
  ddp_backend: fully_sharded
  cpu_offload: true
  pipeline_model_parallel: false

fsdp:
  keep_on_device: whole

model:
  checkpoint_activations: true

optimizer:
  _name: cpu_adam
