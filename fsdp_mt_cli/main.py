"""Parses the command line, and turns errors that are meant for the user into a message."""

import argparse
import importlib.metadata
import io
import logging
import os
import sys
from collections.abc import Sequence

from _fsdp_mt_hook import deprecations
from fsdp_mt.errors import FsdpMtError, describe
from fsdp_mt_cli import (
    demo,
    doctor,
    evaluate,
    export,
    import_model,
    plan,
    prepare,
    preview,
    score,
    shrink,
    train,
    translate,
    user_dir,
)

_COMMANDS = {
    "demo": demo,
    "preview": preview,
    "prepare": prepare,
    "import": import_model,
    "plan": plan,
    "train": train,
    "translate": translate,
    "score": score,
    "evaluate": evaluate,
    "shrink": shrink,
    "export": export,
    "doctor": doctor,
    "user-dir": user_dir,
}


def main(argv: Sequence[str] | None = None) -> None:
    deprecations.hide()
    parser = argparse.ArgumentParser(
        prog="fsdp-mt",
        description="Train multilingual translation models that are too large for one GPU.",
    )
    parser.add_argument(
        "--version", action="version", version=importlib.metadata.version("fsdp-mt")
    )
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args, rest = parser.parse_known_args(argv)
    if rest and ("overrides" not in args or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    vars(args).get("overrides", []).extend(rest)  # argparse leaves those that follow a flag
    # Before fairseq is imported, which would otherwise set up a log of its own.
    logging.basicConfig(format="fsdp-mt: %(message)s", level=logging.WARNING)
    if isinstance(sys.stdout, io.TextIOWrapper):  # for terminals that can't show every script
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args.run(args)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (FsdpMtError, OSError) as error:
        sys.exit(describe(error))
    except KeyboardInterrupt:
        sys.exit(130)
