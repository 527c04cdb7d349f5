# @package _group_
_name: fsdp_transformer_m2m_1_2b
