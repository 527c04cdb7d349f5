# @package _group_
_name: fsdp_transformer_tiny
