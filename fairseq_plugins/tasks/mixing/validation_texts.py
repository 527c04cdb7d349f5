"""The raw text on which `--eval-bleu` scores each direction."""

import functools
from argparse import Namespace
from collections.abc import Sequence
from typing import NamedTuple

from fairseq_plugins.tasks.mixing.stream_splits import sources_of
from fsdp_mt.corpus.folder import corpus_folders, data_folders
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.readers.parallel_text import ParallelText
from fsdp_mt.errors import DataError
from fsdp_mt.scoring.references import find_references


class ValidationText(NamedTuple):
    pair: Pair
    text: ParallelText
    tag: str | None


def validation_texts(args: Namespace, pairs: Sequence[Pair], subset: str) -> list[ValidationText]:
    """Those of the first corpus that validates each direction. The stream may validate fewer."""
    corpora = corpus_folders(data_folders(args.data)[0])
    chosen = dict.fromkeys(pairs, next(iter(corpora)))
    if args.loader == "stream":
        sources = sources_of(args, subset, with_parts=False)
        chosen = {source.pair: source.corpus for source in reversed(sources)}
        pairs = [pair for pair in pairs if pair in chosen]
    texts_of = functools.cache(lambda name: find_references(corpora[name].path, subset))
    for name, files in corpora.items():
        if missing := [str(p) for p in pairs if chosen[p] == name and p not in texts_of(name)]:
            raise DataError(
                f"--eval-bleu needs raw references, and {files.path / 'raw'} has none of {subset} "
                f"for {', '.join(missing)}. Make the data with `fsdp-mt prepare`, or drop the flag."
            )
    tags = {name: name for name in args.tagged_corpora or ()}
    return [ValidationText(p, texts_of(chosen[p])[p], tags.get(chosen[p])) for p in pairs]
