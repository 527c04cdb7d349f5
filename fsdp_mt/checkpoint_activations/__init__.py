"""Activation recomputation that leaves gradients, caches, buffers and FSDP's state as they were."""

from fsdp_mt.checkpoint_activations.wrapper import checkpoint_wrapper

__all__ = ["checkpoint_wrapper"]
