# @package _global_
# Every rank holds the whole model: plain data parallelism.

distributed_training:
  ddp_backend: pytorch_ddp
  cpu_offload: false
  pipeline_model_parallel: false

model:
  checkpoint_activations: false

optimizer:
  _name: adam
