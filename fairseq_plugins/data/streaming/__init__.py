"""`--loader stream`: the stream of `fsdp_mt.stream`, as datasets and iterators of fairseq."""
