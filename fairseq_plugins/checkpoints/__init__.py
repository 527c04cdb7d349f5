"""What a checkpoint holds and how it is named. `fsdp_mt.serialization` stores it."""
