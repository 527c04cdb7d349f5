"""The `fsdp-mt` command: one module for each subcommand, none of which imports torch early."""
