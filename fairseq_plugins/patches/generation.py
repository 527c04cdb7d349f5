"""The places where fairseq's own translation tasks decode."""

import os
from typing import Any

from fairseq import tasks
from fairseq.tasks.translation import TranslationTask

from fairseq_plugins.checkpoints.reading import open_checkpoint
from fairseq_plugins.tasks.language_settings import adopt, stored_settings
from fsdp_mt.sharding.lockstep import lockstep

_stock_setup_task = tasks.setup_task
_stock_inference_with_bleu = TranslationTask._inference_with_bleu


def setup_task(cfg: Any, **kwargs: Any) -> Any:
    """The stock multilingual task decodes with the language tokens of its flags, right or wrong."""
    is_multilingual = getattr(cfg, "task", None) == "translation_multi_simple_epoch"
    if is_multilingual and getattr(cfg, "path", None):
        adopt(cfg, stored_settings(open_checkpoint(cfg.path.split(os.pathsep)[0], None)))
    return _stock_setup_task(cfg, **kwargs)


def inference_with_bleu(task: Any, generator: Any, sample: Any, model: Any) -> Any:
    """fairseq's hangs sharded ranks, as each stops gathering when its own sentences have ended."""
    with lockstep(model):
        return _stock_inference_with_bleu(task, generator, sample, model)
