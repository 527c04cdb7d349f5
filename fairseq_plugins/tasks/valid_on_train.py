"""Validation on the training set.

fairseq keeps one dataset for each name, and validation would turn training's back to its first
epoch. So this subset gets a name and a dataset of its own.
"""

from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig

from fairseq_plugins.config.nodes import get_option

VALID_ON_TRAIN = "valid_on_train"


def training_subset_problems(cfg: DictConfig) -> Iterator[str]:
    train, name = cfg.dataset.train_subset, get_option(cfg.task, "_name")
    if train not in cfg.dataset.valid_subset.split(","):
        return
    if name == "fsdp_translation" and get_option(cfg.task, "eval_bleu"):
        yield (
            f"--eval-bleu can't score --valid-subset {train}, because a data folder keeps no raw "
            "training text. Drop one of them."
        )


def rename_training_subset(cfg: DictConfig) -> None:
    if get_option(cfg.task, "_name") == "fsdp_translation":
        names = cfg.dataset.valid_subset.split(",")
        cfg.dataset.valid_subset = ",".join(
            VALID_ON_TRAIN if name == cfg.dataset.train_subset else name for name in names
        )


def unsampled_training_set(manager: Any) -> Any:
    """The corpora of the first epoch, one after the other."""
    split = manager.args.train_subset
    corpora, details = manager.load_split_datasets(split, training=False, epoch=1, combine=True)
    dataset = manager.load_into_concat_dataset(split, corpora, details)
    dataset.keys = [key for key, _ in corpora]  # these include the directions of --extra-data
    return dataset
