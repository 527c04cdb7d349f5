"""What one loader lacks is refused by name, and a mix that can't be read is refused at once."""

import dataclasses
import logging
from argparse import Namespace
from collections.abc import Iterator, Sequence

from fairseq.dataclass.configs import DatasetConfig
from omegaconf import DictConfig

from fairseq_plugins.config.modes import fsdp_options, stock_only_feature
from fairseq_plugins.config.nodes import flag, get_option
from fairseq_plugins.tasks.mixing.mix_options import STREAM_OPTIONS, stages_of, temperature_of
from fairseq_plugins.tasks.mixing.stream_splits import sources_of
from fairseq_plugins.tasks.valid_on_train import VALID_ON_TRAIN
from fsdp_mt.corpus.folder import corpus_folders, data_folders
from fsdp_mt.errors import OptionError, suggest
from fsdp_mt.stream.shares import Schedule, Stage
from fsdp_mt.stream.stream_sources import Source

logger = logging.getLogger(__name__)

_ADD = "Add the text with `fsdp-mt prepare --add --corpus NAME`"
_WEIGH = "Use --corpus-weights and --sampling-temperature"
_OTHER = "Use --loader fairseq"
# Those of fairseq's loader, each with what to do instead.
_LACKED_OF_TASK = {
    "source_lang": "Use --lang-pairs",
    "extra_data": _ADD,
    "extra_lang_pairs": _ADD,
    "sampling_weights": _WEIGH,
    "sampling_weights_from_file": _WEIGH,
    "virtual_data_size": "Use --virtual-epoch-size",
    "truncate_source": _OTHER,
    "load_alignments": _OTHER,
    "enable_lang_ids": _OTHER,
}
_LACKED_OF_DATASET = {
    "curriculum": "Use --stages",
    "grouped_shuffling": _OTHER,
    "update_ordered_indices_seed": "Each pass has its own order, so drop it",
    "update_epoch_batch_itr": "Each pass has its own batches, so drop it",
}


def loader_problems(cfg: DictConfig, args: Namespace) -> Iterator[str]:
    """`args` are the task's options."""
    if args.loader != "stream":
        for name in filter(vars(args).get, STREAM_OPTIONS):
            yield f"{flag(name)} needs the stream. Add --loader stream (task.loader=stream)."
        return
    lacked = {flag(name): then for name, then in _LACKED_OF_TASK.items() if getattr(args, name)}
    lacked |= {
        flag(name): then
        for name, then in _LACKED_OF_DATASET.items()
        if get_option(cfg.dataset, name) not in (None, 0, False)
    }
    if args.upsample_primary != 1:
        lacked["--upsample-primary"] = _WEIGH
    if args.sampling_method == "RoundRobin":
        lacked["--sampling-method RoundRobin"] = "Use --sampling-method uniform"
    if args.dataset_impl not in (None, "mmap"):
        lacked[f"--dataset-impl {args.dataset_impl}"] = _OTHER
    if feature := stock_only_feature(cfg):
        lacked[f"{feature}, which runs on fairseq's own trainer"] = _OTHER
    for option, remedy in lacked.items():
        yield f"The stream has no {option}. {remedy}."
    if args.virtual_epoch_size is not None and args.virtual_epoch_size < 1:
        yield f"--virtual-epoch-size must be at least 1, not {args.virtual_epoch_size}."


def check_mix(cfg: DictConfig, args: Namespace) -> None:
    """Raise an error or warn. The data must exist, and `args.lang_pairs` must be set."""
    corpora = list(corpus_folders(data_folders(args.data)[0]))
    if args.loader != "stream":
        if len(corpora) > 1:
            logger.warning(
                "fairseq's loader reads only the corpus %s. To train on %s too, add --loader "
                "stream (task.loader=stream).",
                *(corpora[0], ", ".join(corpora[1:])),
            )
        return
    _check_tagged_corpora(args)
    sources, stages = sources_of(args, args.train_subset, with_parts=True), stages_of(args)
    Schedule.of(sources, temperature_of(args), stages)
    unnamed = dict.fromkeys(
        source.corpus
        for source in sources
        if not any(s.corpus_weights is None or source.corpus in s.corpus_weights for s in stages)
    )
    if unnamed:
        logger.warning("No weight is given for %s, so the run doesn't read it.", ", ".join(unnamed))
    _check_best_metric(cfg, args, sources)
    _warn_of_idle_options(cfg, args, stages)


def _corpora_of(args: Namespace) -> list[str]:
    return list({name: None for each in data_folders(args.data) for name in corpus_folders(each)})


def _check_tagged_corpora(args: Namespace) -> None:
    known = _corpora_of(args)
    for name in args.tagged_corpora or ():
        if name not in known:
            raise OptionError(
                f"--tagged-corpora names the corpus {name!r}, but {args.data} has only "
                f"{', '.join(known)}.{suggest(name, known)}"
            )


def _check_best_metric(cfg: DictConfig, args: Namespace, trained: Sequence[Source]) -> None:
    """A direction or a corpus may be trained and not validated."""

    def names(sources: Sequence[Source]) -> set[str]:
        return {name for each in sources for name in (str(each.pair), f"corpus_{each.corpus}")}

    metric, subset = cfg.checkpoint.best_checkpoint_metric, cfg.dataset.valid_subset.split(",")[0]
    name = metric.partition("_")[2]
    corpora = {f"corpus_{corpus}" for corpus in _corpora_of(args)}
    if name not in names(trained) | corpora or subset == VALID_ON_TRAIN:
        return
    if name not in names(sources_of(args, subset, with_parts=False)):
        raise OptionError(
            f"--best-checkpoint-metric {metric} needs {subset} data for "
            f"{name.removeprefix('corpus_')}, and {args.data} has none in the run's "
            "directions. Choose another metric."
        )


def _warn_of_idle_options(cfg: DictConfig, args: Namespace, stages: list[Stage]) -> None:
    if args.corpus_weights is not None and all(s.option != "--corpus-weights" for s in stages):
        logger.warning("--corpus-weights is unused, because each stage has weights of its own.")
    if 0 < (limit := cfg.optimization.max_update) <= sum(s.updates or 0 for s in stages[:-1]):
        logger.warning("--max-update %d ends the run before its last stage begins.", limit)
    if cfg.optimization.skip_remainder_batch:
        logger.warning("--skip-remainder-batch has no effect: the stream's updates are all whole.")
    if cfg.distributed_training.fix_batches_to_gpus:
        logger.warning("--fix-batches-to-gpus has no effect with the stream.")
    if args.enable_reservsed_directions_shared_datasets:
        logger.warning("--enable-reservsed-directions-shared-datasets has no effect on the stream.")
    name = "required_batch_size_multiple"
    usual = next(each.default for each in dataclasses.fields(DatasetConfig) if each.name == name)
    if fsdp_options(cfg).row_width and cfg.dataset[name] not in (1, usual):
        logger.warning("%s has no effect on the stream's rows.", flag(name))
