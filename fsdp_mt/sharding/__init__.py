"""fairscale's FullyShardedDataParallel on CPU and CUDA ranks. No one else uses its insides."""

from fsdp_mt.sharding.fully_sharded import FullyShardedDataParallel

__all__ = ["FullyShardedDataParallel"]
