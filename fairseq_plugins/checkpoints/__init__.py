"""What fairseq's checkpoints hold and how they are named. `fsdp_mt.serialization` stores them."""
