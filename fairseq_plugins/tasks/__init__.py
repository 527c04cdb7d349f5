from fairseq_plugins.tasks import translation

__all__ = ["translation"]
