"""The engine of fsdp-mt. It builds on torch and fairscale, and knows nothing of fairseq.

Its public names are `fsdp_mt.checkpoint_activations.checkpoint_wrapper`,
`fsdp_mt.sharding.FullyShardedDataParallel` and the errors in `fsdp_mt.errors`.
"""
