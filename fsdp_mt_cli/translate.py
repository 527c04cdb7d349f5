"""Translate standard input, line by line."""

import argparse
import io
import select
import sys
from collections.abc import Callable
from typing import Any, cast

from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.text import decode_lines
from fsdp_mt.errors import DataError
from fsdp_mt_cli.arguments import add_model_and_beam

_LINES_AT_ONCE = 2000
_PAUSE_SECONDS = 0.05


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_and_beam(parser)
    parser.add_argument("--from", dest="source", metavar="LANG", required=True)
    parser.add_argument("--to", dest="target", metavar="LANG", required=True)
    parser.add_argument("--tag", metavar="NAME", help="give each line the tag of this corpus")


def run(args: argparse.Namespace) -> None:
    from fairseq_plugins.translator import Translator

    translator, pair = Translator(args.model, args.trust_checkpoint), Pair(args.source, args.target)
    translator.translate([], pair, tag=args.tag)  # reports on these before any input is awaited

    waiting: list[str] = []

    def answer() -> None:
        for line in translator.translate(waiting, pair, args.beam, args.tag):
            sys.stdout.buffer.write(f"{line}\n".encode())
        sys.stdout.buffer.flush()
        waiting.clear()

    stream = cast(io.BufferedReader, sys.stdin.buffer)
    if sys.stdin.isatty() or not stream.seekable():  # a file never pauses
        stream = io.BufferedReader(_WatchedInput(stream, on_pause=answer))
    try:
        for line in decode_lines(stream, "the input"):
            waiting.append(line)
            if len(waiting) == _LINES_AT_ONCE:
                answer()
    except DataError:  # a bad line doesn't cost the good ones before it
        answer()
        raise
    answer()


class _WatchedInput(io.RawIOBase):
    """A pipe or a terminal. Its writer may be waiting for an answer before it writes more."""

    def __init__(self, stream: io.BufferedReader, on_pause: Callable[[], None]) -> None:
        self._raw, self._on_pause = cast(io.RawIOBase, stream.raw), on_pause

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        if not select.select([self._raw], [], [], _PAUSE_SECONDS)[0]:
            self._on_pause()
        return self._raw.readinto(buffer)
