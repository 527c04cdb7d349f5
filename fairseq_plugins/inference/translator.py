"""Translates raw text with nothing but a model's path."""

import os
from collections.abc import Sequence
from pathlib import Path

from fairseq_plugins.inference.torch_backend import TorchBackend
from fairseq_plugins.tasks.translation import FsdpTranslationTask
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.errors import OptionError
from fsdp_mt.interop.ctranslate2.ct2_backend import Ct2Backend
from fsdp_mt.interop.ctranslate2.ct2_manifest import is_ct2_folder
from fsdp_mt.translation.backend import Loading
from fsdp_mt.translation.text_translator import TextTranslator


class Translator(TextTranslator):
    """A trained model.

    Args:
        model: a checkpoint, a save directory for its best one, or an export for fairseq or
            CTranslate2. A list of checkpoints is an ensemble.
        trust_checkpoint: load it even if it holds pickled objects, which can run any code.
        device: "cpu", "cuda" or "cuda:N". The default is a GPU if there is one.
        precision: "fp32", "bf16" or "fp16".
    """

    def __init__(
        self,
        model: str | Path | Sequence[str | Path],
        trust_checkpoint: bool = False,
        *,
        device: str | None = None,
        precision: str | None = None,
    ) -> None:
        paths = list(map(Path, [model] if isinstance(model, str | os.PathLike) else model))
        if not paths:
            raise OptionError("Translator needs a model, and its list is empty.")
        kind = Ct2Backend if any(map(is_ct2_folder, paths)) else TorchBackend
        name = None if device is None else str(device)
        super().__init__(kind(paths, Loading(name, precision, trust=trust_checkpoint)))

    def task(self, pair: Pair, tag: str | None = None) -> FsdpTranslationTask:
        """The task for one direction. Raises if the model doesn't know a language or the tag."""
        if not isinstance(self._backend, TorchBackend):
            raise OptionError("An export for CTranslate2 has no task of fairseq's.")
        return self._backend.task.for_direction(pair, tag)
