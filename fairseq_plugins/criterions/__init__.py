from fairseq_plugins.criterions import fused_cross_entropy

__all__ = ["fused_cross_entropy"]
