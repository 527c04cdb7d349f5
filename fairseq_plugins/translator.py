"""The public home of `Translator`."""

from fairseq_plugins.inference.translator import Translator

__all__ = ["Translator"]
