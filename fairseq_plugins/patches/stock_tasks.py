"""The stock tasks, and parts of them, that fail in fairseq's own commands."""

import argparse
import collections
import math
import os
from typing import Any

import torch
from fairseq import utils
from fairseq.data import ResamplingDataset
from fairseq.data.indexed_dataset import IndexedCachedDataset, IndexedDataset, infer_dataset_impl
from fairseq.models.bart import BARTModel
from fairseq.tasks import FairseqTask
from fairseq.tasks.denoising import DenoisingTask
from fairseq.tasks.legacy_masked_lm import LegacyMaskedLMTask
from fairseq.tasks.multilingual_language_modeling import MultilingualLanguageModelingTask
from fairseq.tasks.semisupervised_translation import SemisupervisedTranslationTask
from fairseq.tasks.translation_from_pretrained_bart import TranslationFromPretrainedBARTTask

_stock_bart_init = TranslationFromPretrainedBARTTask.__init__
_stock_bart_generator = TranslationFromPretrainedBARTTask.build_generator
_stock_set_beam_size = BARTModel.set_beam_size
_stock_denoising_args = DenoisingTask.add_args
_stock_semisupervised_step = SemisupervisedTranslationTask.train_step
_stock_load_legacy = LegacyMaskedLMTask.load_dataset
_stock_lm_batches = MultilingualLanguageModelingTask.eval_lm_dataloader
_stock_cached_item = IndexedCachedDataset.__getitem__


def init_bart(task: Any, args: Any, *dictionaries: Any, **kwargs: Any) -> None:
    """The task reads `args`, which its base class has come to call `cfg`."""
    task.args = args
    _stock_bart_init(task, args, *dictionaries, **kwargs)


def build_bart_generator(
    task: Any,
    models: Any,
    args: Any,
    seq_gen_cls: Any = None,
    extra_gen_cls_kwargs: Any = None,
    prefix_allowed_tokens_fn: Any = None,
) -> Any:
    """The task's own always does a beam search, and ignores sampling, constraints and the like."""
    if getattr(args, "score_reference", False):
        return _stock_bart_generator(task, models, args)
    language = task.target_dictionary.index(f"[{task.args.target_lang}]")
    options = {"eos": language, **(extra_gen_cls_kwargs or {})}
    return FairseqTask.build_generator(
        task, models, args, seq_gen_cls, options, prefix_allowed_tokens_fn
    )


def set_beam_size(model: Any, beam: int) -> None:
    """After this, BART takes any batch for beams. `--eval-bleu` calls it before training starts."""
    if not model.training:
        _stock_set_beam_size(model, beam)


def add_denoising_args(parser: argparse.ArgumentParser) -> None:
    """The task adds two flags that BART's model has added already, which argparse refuses."""
    group = parser.add_argument_group("Denoising", conflict_handler="resolve")
    _stock_denoising_args(group)


def semisupervised_step(
    task: Any, sample: Any, model: Any, criterion: Any, *args: Any, **kwargs: Any
) -> Any:
    """The task adds each log to keys that don't exist. So it gets none, and we sum them."""
    totals: dict[str, Any] = collections.defaultdict(float)

    def without_log(model: Any, batch: Any) -> Any:
        loss, size, log = criterion(model, batch)
        for key, value in log.items():
            totals[key] += value
        return loss, size, {}

    loss, size, _ = _stock_semisupervised_step(task, sample, model, without_log, *args, **kwargs)
    return loss, size, totals


def load_legacy(
    task: Any, split: str, epoch: int = 1, combine: bool = False, **unused: Any
) -> None:
    """The task refuses the trainer's other arguments, and doesn't look for the data's format."""
    if task.args.dataset_impl is None:
        folder = utils.split_paths(task.args.data)[0]
        task.args.dataset_impl = infer_dataset_impl(os.path.join(folder, split))
    _stock_load_legacy(task, split, epoch, combine)


def lm_batches(task: Any, *args: Any, **kwargs: Any) -> Any:
    """`fairseq-eval-lm` wants one epoch's batches, and the multilingual task starts no epoch."""
    return _stock_lm_batches(task, *args, **kwargs).next_epoch_itr(shuffle=False)


def resample(dataset: Any, size_ratio: float, replace: bool, **options: Any) -> ResamplingDataset:
    """The multilingual language model asks for a ratio of 1 without replacement, which is refused.

    The size is rounded up, so the next lower ratio gives every sample once.
    """
    if size_ratio == 1 and not replace:
        size_ratio = math.nextafter(1, 0)
    return ResamplingDataset(dataset, size_ratio=size_ratio, replace=replace, **options)


def cached_item(dataset: Any, index: int) -> torch.Tensor:
    """The trainer reads its first batch before any has been prefetched."""
    if index in dataset.cache_index:
        return _stock_cached_item(dataset, index)
    item = IndexedDataset.__getitem__(dataset, index)
    if dataset.data_file:  # an open file can't be pickled for a data worker
        dataset.data_file.close()
        dataset.data_file = None
    return item
