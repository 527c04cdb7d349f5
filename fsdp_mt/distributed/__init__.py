"""Process groups and collectives, on NCCL, on gloo, and in a process that is alone."""
