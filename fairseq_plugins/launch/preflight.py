"""Checks a training run's options and files once, before any rank starts."""

import importlib.util
import logging
import os
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from fairseq.dataclass.utils import merge_with_parent
from omegaconf import DictConfig

from fairseq_plugins.checkpoints.save_dir import SaveDir
from fairseq_plugins.checkpoints.stock_shards import has_stock_shards
from fairseq_plugins.config.checks import option_problems
from fairseq_plugins.config.idle_options import idle_options
from fairseq_plugins.config.modes import fsdp_options, stock_only_feature
from fairseq_plugins.config.nodes import flag, get_option, set_option
from fairseq_plugins.config.settings import CheckpointSettings
from fairseq_plugins.finetuning.additions import keep_ids
from fairseq_plugins.finetuning.configuring import take_architecture, take_task
from fairseq_plugins.tasks.data_checks import data_problems
from fairseq_plugins.tasks.mixing.stream_checks import check_mix, loader_problems
from fairseq_plugins.tasks.task_options import FsdpTranslationConfig, pairs_in_data, to_stock_args
from fairseq_plugins.tasks.unused_options import unused_option_problems, warn_of_unused_options
from fairseq_plugins.tasks.valid_on_train import rename_training_subset, training_subset_problems
from fsdp_mt.corpus.pairs import parse_pairs
from fsdp_mt.errors import OptionError

logger = logging.getLogger(__name__)


def check_run(cfg: DictConfig) -> None:
    """Raise an error that lists every problem, or else set the options that others imply."""
    take_architecture(cfg)
    stock_feature = stock_only_feature(cfg)
    args = _options_of_our_task(cfg)
    problems = [
        *(loader_problems(cfg, args) if args else ()),
        *option_problems(cfg),
        *idle_options(cfg, refused=True),
        *unused_option_problems(cfg),
        *training_subset_problems(cfg),
        *_checkpoint_problems(CheckpointSettings.read(cfg.checkpoint), stock_feature),
        *(list(_task_file_problems(cfg)) or data_problems(cfg)),
    ]
    if problems:
        raise OptionError("\n".join(problems))
    take_task(cfg, stock_feature)
    if args and (pairs := args.lang_pairs or pairs_in_data(args)):  # or else the task says so
        args.lang_pairs = list(map(str, parse_pairs(",".join(pairs))))
        check_mix(cfg, args)
        keep_ids(cfg, args)
    for warning in idle_options(cfg, refused=False):
        logger.warning("%s", warning)
    if stock_feature and not cfg.checkpoint.no_save:
        logger.warning(
            "With %s, fairseq saves the checkpoints itself. Ctrl-C and SIGTERM end the run without "
            "saving, and a diverged or half-written state can replace checkpoint_last.pt. So keep "
            "several checkpoints. Their unused _float_tensor buffers may hold NaN.",
            stock_feature,
        )
    warn_of_unused_options(cfg)
    rename_training_subset(cfg)
    if fsdp_options(cfg).recompute_policy:
        set_option(cfg.model, "checkpoint_activations", True)


def _options_of_our_task(cfg: DictConfig) -> Namespace | None:
    if get_option(cfg.task, "_name") != "fsdp_translation":
        return None
    # Under plain Hydra, the node has only what the recipe and the overrides have set.
    return to_stock_args(merge_with_parent(FsdpTranslationConfig(), cfg.task))


def _checkpoint_problems(saving: CheckpointSettings, stock_feature: str | None) -> Iterator[str]:
    if source := SaveDir(saving).named_source():
        option, path = source
        if not (path.is_file() or has_stock_shards(path)):
            yield f"{flag(option)} {path} does not exist. Check the path."
    elif stock_feature:
        own = SaveDir(saving)
        if own.checkpoints() and own.last not in own.checkpoints():
            yield (
                f"{own.last} is missing, so {stock_feature} would start afresh. Add --restore-file."
            )
    is_async = stock_feature and saving.write_checkpoints_asynchronously
    if is_async and not importlib.util.find_spec("iopath"):  # fairseq would exit 0, untrained
        yield (
            f"With {stock_feature}, --write-checkpoints-asynchronously needs iopath. Drop the "
            "flag, or run: pip install iopath"
        )
    resets = ("reset_optimizer", "reset_lr_scheduler", "reset_meters", "reset_dataloader")
    clashing = [flag(name) for name in resets if getattr(saving, name)]
    clashing += ["--restore-file"] * (saving.restore_file != "checkpoint_last.pt")
    if saving.finetune_from_model and clashing:
        yield f"--finetune-from-model resets all but the weights by itself. Drop {clashing[0]}."
    folder = Path(saving.save_dir).absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not nearest.is_dir():
        yield f"--save-dir {saving.save_dir} is a file, or lies in one. Name a folder."
    elif not os.access(nearest, os.W_OK | os.X_OK, effective_ids=True):
        yield f"Can't save checkpoints, as {nearest} is read-only. Choose another --save-dir."


def _task_file_problems(cfg: DictConfig) -> Iterator[str]:
    names = ("lang_dict", "source_dict", "target_dict", "fixed_dictionary")
    for name in (*names, "sampling_weights_from_file"):
        if (path := get_option(cfg.task, name)) and not os.path.isfile(path):
            yield f"{flag(name)} {path} does not exist. Check the path."
