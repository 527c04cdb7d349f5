"""Lets fairseq take several user dirs, and loads them before anything that the plugin changes.

A config holds them as fairseq holds several data folders: in one string, with colons between them.
The first four functions each take the module of fairseq's that was just imported.
"""

import argparse
import dataclasses
import functools
import importlib
import logging
import os
from collections.abc import Callable
from typing import Any

from _fsdp_mt_hook.folders import is_our_user_dir
from _fsdp_mt_hook.options import FsdpOptions

logger = logging.getLogger(__name__)

_FLAG = "--user-dir"

# What each function that loads first goes on to call, by its module and name. The plugin puts its
# own here and not into the module, where a user may have wrapped the function in the meantime.
CALLEES: dict[tuple[Any, str], Callable[..., Any]] = {}


def import_several(utils: Any) -> None:
    """Ours goes first, so that a user's plugin builds on the mended fairseq in either order."""
    stock_import = utils.import_user_module

    @functools.wraps(stock_import)
    def import_user_module(args: Any) -> None:
        if (given := getattr(args, "user_dir", None)) is not None:
            for folder in sorted(_folders(os.fspath(given)), key=is_our_user_dir, reverse=True):
                stock_import(argparse.Namespace(user_dir=folder))

    utils.import_user_module = import_user_module


def load_before_parsing(options: Any) -> None:
    """fairseq keeps the last flag, and loads a list's only once its own parsing has begun."""
    stock_get_parser = options.get_parser

    @functools.wraps(stock_get_parser)
    def get_parser(*args: Any, **kwargs: Any) -> Any:
        load_from_flags(None)
        parser = stock_get_parser(*args, **kwargs)
        parser._option_string_actions[_FLAG].__class__ = _AddFolder
        return parser

    def load(parser: Any, input_args: list[str] | None = None, *args: Any, **kwargs: Any) -> None:
        load_from_flags(input_args)

    options.get_parser = get_parser
    _hand_over(options, "parse_args_and_arch", load)


def convert_with_our_flags(utils: Any) -> None:
    """A script that took this function before it loaded the plugin would lose our flags' values."""
    _hand_over(utils, "convert_namespace_to_omegaconf", lambda *args, **kwargs: None)


def load_before_launch(utils: Any) -> None:
    """Under Hydra, fairseq reads the user dir only in `main`: too late to change the launch."""
    stock_rank = utils.distributed_main

    @functools.wraps(stock_rank)
    def distributed_main(index: int, main: Any, cfg: Any, kwargs: Any) -> Any:
        _load(cfg.common)  # a spawned rank looks at the model's class before it calls `main`
        return stock_rank(index, main, cfg, kwargs)

    def load(cfg: Any, *args: Any, **kwargs: Any) -> None:
        _load(cfg.common)
        has_options = cfg.get("fsdp") not in (None, dataclasses.asdict(FsdpOptions()))
        if has_options and not _is_the_plugins(utils.distributed_main):
            raise SystemExit(
                "fsdp-mt: fsdp.* options are set, but common.user_dir does not name the plugin. "
                "Set it to the output of `fsdp-mt user-dir`."
            )

    utils.distributed_main = distributed_main
    _hand_over(utils, "call_main", load)


def _hand_over(module: Any, name: str, load: Callable[..., None]) -> None:
    """Make a function `load` first, until the plugin has taken the call over."""
    stock = CALLEES[module, name] = getattr(module, name)

    @functools.wraps(stock)
    def load_and_call(*args: Any, **kwargs: Any) -> Any:
        if CALLEES[module, name] is stock:
            load(*args, **kwargs)
        return CALLEES[module, name](*args, **kwargs)

    setattr(module, name, load_and_call)


def _is_the_plugins(function: Any) -> bool:
    return getattr(function, "__module__", "").startswith("fairseq_plugins.")


class _AddFolder(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, folder: Any, flag: str | None = None) -> None:
        earlier = getattr(namespace, self.dest, self.default)
        joined = folder if earlier is self.default else earlier + os.pathsep + folder
        setattr(namespace, self.dest, joined)


def load_from_flags(words: list[str] | None) -> None:
    """Import the user dirs that a list of flags names, or else those of the command line."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(_FLAG, action=_AddFolder)
    _load(parser.parse_known_args(words)[0])


def _load(args: Any) -> None:
    importlib.import_module("fairseq.utils").import_user_module(args)


def _folders(given: str) -> list[str]:
    """Python has room for one package of each name. Of several, the last counts, as in fairseq."""
    named: dict[str, str] = {}
    for folder in [given] if os.path.exists(given) else filter(None, given.split(os.pathsep)):
        name = os.path.basename(os.path.abspath(folder))
        if os.path.realpath(named.get(name, folder)) != os.path.realpath(folder):
            _warn_once(f"The user dir {named[name]} is left out, as {folder} has the same name.")
        named[name] = folder
    return list(named.values())


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)
