# Trains an imported or trained model further. The architecture, the vocabulary and the language
# tokens are taken from that model. docs/finetuning.md shows how to prepare the data.
#
#   fsdp-mt train finetune task.data=DIR checkpoint.finetune_from_model=MODEL

defaults:
  - hydra/job_logging: stdout
  - shared/base
  - memory: offload
  - precision: fp32
  - _self_

task:
  encoder_langtok: null  # this key and the next are taken from the model
  decoder_langtok: false

dataset:
  max_tokens: 1024
  skip_invalid_size_inputs_valid_test: true

model:
  share_all_embeddings: null  # taken from the model
  dropout: 0.1
  attention_dropout: 0.1

lr_scheduler:
  warmup_updates: 500

optimization:
  lr: [0.00005]
  update_freq: [4]
  max_update: 20000

checkpoint:
  finetune_from_model: ???
  patience: 5
