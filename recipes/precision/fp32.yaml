# @package _global_
common:
  bf16: false
  fp16: false
