# @package _global_
common:
  bf16: true
  fp16: false
