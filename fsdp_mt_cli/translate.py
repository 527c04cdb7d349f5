"""Translate standard input, line by line."""

import argparse
import io
import sys
from typing import cast

from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.text import decode_lines
from fsdp_mt.errors import DataError
from fsdp_mt_cli.arguments import add_model_and_beam

_LINES_AT_ONCE = 2000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_and_beam(parser)
    parser.add_argument("--from", dest="source", metavar="LANG", required=True)
    parser.add_argument("--to", dest="target", metavar="LANG", required=True)


def run(args: argparse.Namespace) -> None:
    from fairseq_plugins.translator import Translator

    translator, pair = Translator(args.model, args.trust_checkpoint), Pair(args.source, args.target)
    translator.translate([], pair)  # reports on the languages before any input is awaited

    waiting: list[str] = []

    def answer() -> None:
        for line in translator.translate(waiting, pair, args.beam):
            sys.stdout.buffer.write(f"{line}\n".encode())
        sys.stdout.buffer.flush()
        waiting.clear()

    at_once = 1 if sys.stdin.isatty() else _LINES_AT_ONCE
    try:
        for line in decode_lines(cast(io.BufferedReader, sys.stdin.buffer), "the input"):
            waiting.append(line)
            if len(waiting) == at_once:
                answer()
    except DataError:  # a bad line doesn't cost the good ones before it
        answer()
        raise
    answer()
