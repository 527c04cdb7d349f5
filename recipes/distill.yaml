# Trains a student from `fsdp-mt shrink` on its teacher's translations. The architecture, the
# vocabulary and the language tokens are taken from the student. docs/distilling.md has all steps.
#
#   fsdp-mt train distill task.data=DIR checkpoint.finetune_from_model=STUDENT

defaults:
  - hydra/job_logging: stdout
  - shared/base
  - memory: replicate  # a student is small
  - precision: fp32
  - _self_

task:
  encoder_langtok: null  # this key and the next are taken from the student
  decoder_langtok: false
  eval_bleu: true

dataset:
  max_tokens: 4096
  skip_invalid_size_inputs_valid_test: true

model:
  share_all_embeddings: null  # taken from the student
  dropout: 0.1

lr_scheduler:
  warmup_updates: 200

optimization:
  lr: [0.0005]  # a model that has lost layers has more to learn than one that is finetuned
  max_update: 50000

checkpoint:
  finetune_from_model: ???
  # A student learns its teacher's wording, so its loss on human references is a poor guide.
  best_checkpoint_metric: bleu
  maximize_best_checkpoint_metric: true
  patience: 5
