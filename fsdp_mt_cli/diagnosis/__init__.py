"""The checks of `fsdp-mt doctor`."""
