"""The places where fairseq's own translation tasks decode."""

import os
import traceback
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import numpy as np
from fairseq import tasks
from fairseq.tasks.translation import TranslationTask
from omegaconf import DictConfig

from fairseq_plugins.adapters.config_adapter import root_of
from fairseq_plugins.checkpoints.reading import open_checkpoint
from fairseq_plugins.config.nodes import as_dict, get_option
from fairseq_plugins.tasks.generation_shard import GenerationShard
from fairseq_plugins.tasks.language_settings import adopt
from fairseq_plugins.tasks.translation import FsdpTranslationTask
from fsdp_mt.errors import OptionError, describe
from fsdp_mt.sharding.lockstep import lockstep

_stock_setup_task = tasks.setup_task
_stock_filter = tasks.FairseqTask.filter_indices_by_size
_stock_inference_with_bleu = TranslationTask._inference_with_bleu


def setup_task(cfg: Any, trust: bool = False, **kwargs: Any) -> Any:
    """The stock multilingual task decodes with the language tokens of its flags, right or wrong."""
    name = get_option(cfg, "task") or get_option(cfg, "_name")
    if get_option(cfg, "task") == "translation_multi_simple_epoch" and get_option(cfg, "path"):
        adopt(cfg, open_checkpoint(cfg.path.split(os.pathsep)[0], None, trust).language_settings)
    if trust and issubclass(tasks.TASK_REGISTRY.get(name, object), FsdpTranslationTask):
        kwargs["trust"] = True  # ours opens the checkpoint itself
    task = _stock_setup_task(cfg, **kwargs)
    if _is_in_generate():
        # A task without a dataclass gets all of the command's flags.
        task.shard_options = (
            get_option(root_of(cfg), "dataset") if isinstance(cfg, DictConfig) else cfg
        )
    return task


def _is_in_generate() -> bool:
    """No option tells it from `fairseq-eval-lm`, which takes its shard by itself."""
    specs = (frame.f_globals.get("__spec__") for frame, _ in traceback.walk_stack(None))
    return any(spec and spec.name == "fairseq_cli.generate" for spec in specs)


def filter_indices_by_size(task: Any, *args: Any, **kwargs: Any) -> np.ndarray:
    """`fairseq-generate` accepts `--num-shards` and `--shard-id`, and translates every line."""
    indices = _stock_filter(task, *args, **kwargs)
    try:
        return GenerationShard.read(getattr(task, "shard_options", None)).select(indices)
    except OptionError as error:
        raise SystemExit(describe(error)) from error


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
