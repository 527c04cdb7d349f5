# @package _global_
# A pipeline of two stages in the place of FSDP.

distributed_training:
  ddp_backend: pytorch_ddp
  cpu_offload: false
  pipeline_model_parallel: true
  pipeline_devices: "0,1"  # one for each stage
  pipeline_balance: null  # chosen by cost
  pipeline_chunks: 4
  pipeline_checkpoint: except_last

optimizer:
  _name: adam
