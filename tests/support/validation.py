"""Runs `fairseq-validate` inside a test's ranks."""

import copy
from unittest import mock

from tests.support.ranks import rank_and_size
from tests.support.runs import parse, parse_flags


def printed(function, *args):
    """The figures of each subset that the call validates."""
    from fairseq.logging.progress_bar import NoopProgressBar

    found = {}

    def record(bar, stats, tag=None, step=None):
        found[tag] = dict(stats)

    with mock.patch.object(NoopProgressBar, "print", record):
        function(*args)
    return found


def validate(command):
    from fairseq_cli import validate

    rank, size = rank_and_size()
    command += f" --distributed-world-size {size} --distributed-rank {rank}"
    given = parse_flags(command, "get_validation_parser", suppress_defaults=True)
    validate.main(copy.deepcopy(parse(command, "get_validation_parser")), given)
