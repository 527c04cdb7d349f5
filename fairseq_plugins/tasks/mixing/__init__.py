"""The part of `fsdp_translation` that mixes corpora with the stream."""
