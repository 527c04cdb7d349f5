"""Checks a training run's options and files once, before any rank starts."""

import os
from collections.abc import Iterator
from pathlib import Path

from omegaconf import DictConfig

from fairseq_plugins.checkpoints.save_dir import SaveDir
from fairseq_plugins.checkpoints.stock_shards import has_stock_shards
from fairseq_plugins.config.checks import option_problems
from fairseq_plugins.config.modes import fsdp_options, stock_only_feature
from fairseq_plugins.config.nodes import flag, get_option, set_option
from fairseq_plugins.config.settings import CheckpointSettings
from fairseq_plugins.finetuning.configuring import take_architecture, take_task
from fsdp_mt.corpus.folder import binarized_pairs
from fsdp_mt.errors import OptionError

_MULTILINGUAL_TASKS = ("fsdp_translation", "translation_multi_simple_epoch")


def check_run(cfg: DictConfig) -> None:
    """Raise an error that lists every problem, or else set the options that others imply."""
    take_architecture(cfg)
    stock_feature = stock_only_feature(cfg)
    problems = [
        *option_problems(cfg),
        *_checkpoint_problems(CheckpointSettings.read(cfg.checkpoint), stock_feature),
        *_task_file_problems(cfg),
    ]
    if problems:
        raise OptionError("\n".join(problems))
    take_task(cfg, stock_feature)
    if fsdp_options(cfg).recompute_policy:
        set_option(cfg.model, "checkpoint_activations", True)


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
    if get_option(cfg.task, "_name") in _MULTILINGUAL_TASKS:
        yield from _multilingual_data_problems(cfg)


def _multilingual_data_problems(cfg: DictConfig) -> Iterator[str]:
    data = get_option(cfg.task, "data")
    if not data:
        yield "No data folder is given. Add task.data=DIR, with a folder from `fsdp-mt prepare`."
        return
    if os.path.isfile(data):  # it lists the folders
        return
    folders = [Path(folder) for folder in data.split(os.pathsep)]
    if missing := [str(folder) for folder in folders if not folder.is_dir()]:
        yield f"The data folder {missing[0]} does not exist. Make it with `fsdp-mt prepare`."
        return

    def directions(split: str, within: list[Path]) -> set[str]:
        pairs = [pair for folder in within for pair in binarized_pairs(folder, split)]
        return {str(pair) for pair in pairs} | {str(pair.reversed()) for pair in pairs}

    wanted = get_option(cfg.task, "lang_pairs") or directions(cfg.dataset.train_subset, folders)
    if isinstance(wanted, str):
        wanted = [] if os.path.isfile(wanted) else [pair.strip() for pair in wanted.split(",")]
    splits = dict.fromkeys(cfg.dataset.valid_subset.split(","), folders[:1])
    for split, within in ({cfg.dataset.train_subset: folders} | splits).items():
        if absent := sorted(set(wanted) - directions(split, within)):
            yield (
                f"{data} has no {split} data for {', '.join(absent)}. Prepare it, or leave those "
                "out of --lang-pairs."
            )
