"""Print the path for fairseq's --user-dir."""

import argparse

from _fsdp_mt_hook.folders import user_dir


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> None:
    print(user_dir())
