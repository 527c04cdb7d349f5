"""Score each pair of a corpus by its log-probability under a model, and keep the good ones."""

import argparse
import sys
from collections.abc import Iterator

from fsdp_mt.bulk.pair_scoring import Item, PairScoring
from fsdp_mt.bulk.pump import Pump, count_readable
from fsdp_mt.corpus.readers.formats import format_by_suffix
from fsdp_mt.corpus.readers.sources import find_corpora
from fsdp_mt.errors import OptionError
from fsdp_mt.translation.jobs import ScoringJob
from fsdp_mt.translation.text_translator import TextTranslator
from fsdp_mt_cli import output_file, running
from fsdp_mt_cli.arguments import PATH_HELP, add_layout, layout_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    running.add_models(parser)
    parser.add_argument("input", metavar="PATH", help=PATH_HELP)
    add_layout(parser)
    parser.add_argument(
        "--min-score", metavar="X", type=float, help="write only the pairs that score at least X"
    )
    output_file.add_output(parser)
    running.add_running(parser)


def run(args: argparse.Namespace) -> None:
    if args.min_score is not None and not args.min_score <= 0:
        raise OptionError(f"--min-score {args.min_score} would keep nothing: scores are below 0.")
    if args.output and (named := format_by_suffix(args.output)) and named.name != "JSON":
        raise OptionError(
            f"score writes JSON Lines, but {args.output} would be read as {named.name}. Give "
            "--output a name that ends in .jsonl."
        )
    if running.torchrun_rank(args):
        running.serve_rank_0(args.models, args)
    corpora = find_corpora([args.input], layout_of(args))
    output_file.check(args, [path for own in corpora.values() for c in own for path in c.files])

    def items() -> Iterator[Item]:
        return ((pair, texts) for pair, own in corpora.items() for each in own for texts in each)

    with running.open_backend(args.models, args) as backend:
        translator, batching = TextTranslator(backend), running.batching_of(args)
        jobs = {
            p: ScoringJob(backend, translator.direction(p, args.tag), batching) for p in corpora
        }
        work = PairScoring(jobs, args.min_score)
        total = count_readable(items()) if args.output else None
        settings = {"--pairs": list(corpora), "--min-score": args.min_score}
        with output_file.opened(args, backend, settings) as output:
            Pump(work, output, args.window, backend.ranks).run(items(), total, bool(args.output))
    print(work.summary(), file=sys.stderr)
