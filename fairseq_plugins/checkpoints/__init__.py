"""What fairseq's checkpoints hold and how they are named. `fsdp_mt.state` stores them."""
