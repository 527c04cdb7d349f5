"""Finds a run's sources, and gives each the tokens and the id that the task's batches carry."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from fairseq_plugins.data.streaming.stream_collation import Marks, StreamCollater
from fairseq_plugins.data.streaming.stream_datasets import TrainingStream, ValidationSet
from fairseq_plugins.data.unwrapping import NO_TOKEN, BatchFormat
from fairseq_plugins.tasks.mixing.mix_options import stages_of, temperature_of
from fsdp_mt.corpus.folder import SUBWORD_MODEL, data_folders
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.errors import DataError, OptionError
from fsdp_mt.stream.resampling import Resampler
from fsdp_mt.stream.shares import Schedule
from fsdp_mt.stream.stream_sources import Source, find_sources


def sources_of(args: Namespace, split: str, with_parts: bool) -> list[Source]:
    """Several folders are parts of the training text. Other splits come from the first.

    Those may lack some directions, since an added corpus need bring no test set.
    """
    is_trained = split == args.train_subset
    folders = data_folders(args.data)[: None if is_trained else 1]
    pairs = [Pair(*name.split("-")) for name in args.lang_pairs]
    sources = find_sources(folders, split, pairs, with_parts)
    absent = sorted(map(str, set(pairs) - {source.pair for source in sources}))
    if absent and (is_trained or not sources):
        more = f" and {len(absent) - 10:,} more" * (len(absent) > 10)
        raise DataError(
            f"{args.data} has no {split} data for {', '.join(absent[:10])}{more}. Prepare it, or "
            "leave those out of --lang-pairs."
        )
    return sources


def training_stream(task: Any) -> TrainingStream:
    args = task.args
    sources = sources_of(args, args.train_subset, with_parts=True)
    schedule = Schedule.of(sources, temperature_of(args), stages_of(args))
    resamplers = []
    if args.subword_sampling:
        if not task.subword_model:
            raise OptionError(
                f"--subword-sampling needs the data's sentencepiece model, and {args.data} has no "
                f"{SUBWORD_MODEL}. Copy it there."
            )
        if task.source_dictionary != task.target_dictionary:
            raise OptionError("--subword-sampling needs one dictionary for sources and targets.")
        symbols = task.source_dictionary.symbols
        models = filter(None, (task.subword_model, task.target_subword_model))
        resamplers = [Resampler(model, symbols, args.subword_sampling) for model in models]
    return TrainingStream(_collater(task, sources, resamplers), schedule, args.virtual_epoch_size)


def validation_set(task: Any, split: str, with_parts: bool) -> ValidationSet:
    return ValidationSet(_collater(task, sources_of(task.args, split, with_parts)))


def _collater(
    task: Any, sources: Sequence[Source], resamplers: Sequence[Resampler] = ()
) -> StreamCollater:
    args, dictionary = task.args, task.source_dictionary
    form = BatchFormat(
        *(dictionary.pad(), dictionary.eos(), args.left_pad_source, args.left_pad_target),
        has_target=True,
        has_source_id=False,
        has_target_id=False,
    )
    offsets = [task.log_rows.id_offset(str(each.pair), each.corpus) for each in sources]
    return StreamCollater(sources, [_marks(task, s) for s in sources], offsets, form, resamplers)


def _marks(task: Any, source: Source) -> Marks:
    """Language tokens stand where fairseq's loader puts them. A tag is the start of the text."""
    args, manager, eos = task.args, task.data_manager, task.source_dictionary.eos()
    encoder_spec, decoder_spec = args.langtoks["main"]
    first = manager.get_encoder_langtok(*source.pair, encoder_spec or None)
    second = manager.get_decoder_langtok(source.pair.target, decoder_spec or None)
    tag = (task.tag_id(source.corpus),) if source.corpus in (args.tagged_corpora or ()) else ()
    if not args.lang_tok_replacing_bos_eos:
        return Marks(_tokens(first) + tag, (), NO_TOKEN, _tokens(second), eos)
    end = NO_TOKEN if first is None else first
    return Marks(tag, (eos,) * args.keep_source_eos, end, (), eos if second is None else second)


def _tokens(token: int | None) -> tuple[int, ...]:
    return () if token is None else (token,)
