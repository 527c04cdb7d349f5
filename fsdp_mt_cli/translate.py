"""Translate standard input or a file, line by line."""

import argparse
import dataclasses
import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from fsdp_mt.bulk.pump import Pump, count_readable
from fsdp_mt.bulk.translating import Translating, parse_requests, watched
from fsdp_mt.corpus.compression import is_file
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.text import decode_lines, read_lines
from fsdp_mt.errors import DataError
from fsdp_mt.translation.jobs import Request, TranslationJob
from fsdp_mt.translation.text_translator import TextTranslator
from fsdp_mt_cli import output_file, running


def add_arguments(parser: argparse.ArgumentParser) -> None:
    running.add_models(parser)
    parser.add_argument("--from", dest="source", metavar="LANG", required=True)
    parser.add_argument("--to", dest="target", metavar="LANG", required=True)
    parser.add_argument("--input", metavar="FILE", type=Path, help="compressed or not")
    output_file.add_output(parser)
    parser.add_argument("--json", action="store_true", help="write JSON Lines, with scores")
    parser.add_argument(
        "--json-input",
        action="store_true",
        help='read lines like {"source": ..., "prefix": ..., "terms": [...]}',
    )
    search = running.add_search(parser)
    search.add_argument(
        "--nbest", metavar="N", type=int, help="translations or samples of each line, as JSON"
    )
    search.add_argument("--prefix", metavar="TEXT", default="", help="starts every translation")
    search.add_argument(
        "--term",
        metavar="TEXT",
        action="append",
        default=[],
        help="appears in every translation. It can be repeated",
    )
    running.add_running(parser)


def run(args: argparse.Namespace) -> None:
    options, pair = running.search_of(args), Pair(args.source, args.target)
    as_json, name = args.json or options.nbest > 1, str(args.input or "the input")
    if running.torchrun_rank(args):
        running.serve_rank_0(args.models, args)
    output_file.check(args, [args.input or Path("/dev/stdin")])
    if args.input and not (args.input.exists() or is_file(args.input)):
        raise DataError(f"There is no file {args.input}. Check the path.")
    settings = {
        **{"--from or --to": pair, "--json": as_json},
        **{f"--{key.replace('_', '-')}": x for key, x in dataclasses.asdict(options).items()},
    }
    with running.open_backend(args.models, args) as backend:
        direction = TextTranslator(backend).direction(pair, args.tag)  # before input is awaited
        backend.check_search(options, has_terms=bool(args.term))
        job = TranslationJob(backend, direction, options, running.batching_of(args), name, as_json)
        can_count = args.output and args.input and is_file(args.input)
        total = count_readable(read_lines(args.input)) if can_count else None
        with output_file.opened(args, backend, settings) as output:
            pump = Pump(Translating(job, as_json), output, args.window, backend.ranks)
            pump.run(_requests(args, name, pump), total, shows_bar=bool(args.output))


def _requests(args: argparse.Namespace, name: str, pump: Pump) -> Iterator[Request]:
    usual = Request("", args.prefix, tuple(args.term))
    if args.input:
        lines = read_lines(args.input)
    else:
        stdin = cast(io.BufferedReader, sys.stdin.buffer)
        lines = decode_lines(stdin if args.output else watched(stdin, pump.flush), name)
    if args.json_input:
        return parse_requests(lines, name, usual)
    return (usual._replace(source=line) for line in lines)
