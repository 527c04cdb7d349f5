from fairseq_plugins.models import architectures

__all__ = ["architectures"]
