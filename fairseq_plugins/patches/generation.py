"""The places where fairseq's own translation tasks decode."""

import os
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from fairseq import tasks
from fairseq.tasks.translation import TranslationTask

from fairseq_plugins.checkpoints.reading import open_checkpoint
from fairseq_plugins.config.nodes import as_dict, get_option
from fairseq_plugins.tasks.language_settings import adopt
from fairseq_plugins.tasks.translation import FsdpTranslationTask
from fsdp_mt.sharding.lockstep import lockstep

_stock_setup_task = tasks.setup_task
_stock_inference_with_bleu = TranslationTask._inference_with_bleu


def setup_task(cfg: Any, trust: bool = False, **kwargs: Any) -> Any:
    """The stock multilingual task decodes with the language tokens of its flags, right or wrong."""
    name = get_option(cfg, "task") or get_option(cfg, "_name")
    if get_option(cfg, "task") == "translation_multi_simple_epoch" and get_option(cfg, "path"):
        adopt(cfg, open_checkpoint(cfg.path.split(os.pathsep)[0], None, trust).language_settings)
    if trust and issubclass(tasks.TASK_REGISTRY.get(name, object), FsdpTranslationTask):
        kwargs["trust"] = True  # ours opens the checkpoint itself
    return _stock_setup_task(cfg, **kwargs)


def inference_with_bleu(task: Any, generator: Any, sample: Any, model: Any) -> Any:
    """fairseq's hangs sharded ranks, as each stops gathering when its own sentences have ended."""
    with lockstep(model):
        return _stock_inference_with_bleu(task, generator, sample, model)


def taking_prefixes(build: Callable[..., Any]) -> Callable[..., Any]:
    """Some tasks' `build_generator` lacks an argument that the hub interface always passes."""

    def build_generator(
        task: Any,
        models: Any,
        args: Any,
        seq_gen_cls: Any = None,
        extra_gen_cls_kwargs: Any = None,
        prefix_allowed_tokens_fn: Any = None,
    ) -> Any:
        if prefix_allowed_tokens_fn:  # the base class looks for it among the options too
            args = Namespace(**as_dict(args))
            args.prefix_allowed_tokens_fn = prefix_allowed_tokens_fn
        return build(task, models, args, seq_gen_cls, extra_gen_cls_kwargs)

    return build_generator
