"""Puts a function or class of ours in the place of one of fairseq's."""

import contextlib
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from fairseq import utils

from _fsdp_mt_hook.user_dirs import CALLEES

# The command's own module is __main__ under `python -m`, and __mp_main__ in the ranks it spawns.
_IMPORTERS = {"fairseq", "fairseq_cli", "__main__", "__mp_main__"}


def stock_function(module: ModuleType, name: str) -> Any:
    """fairseq's own, from under the start-up hook's wrapper. Take it before it is replaced."""
    return CALLEES.get((module, name)) or getattr(module, name)


def replace(owner: Any, name: str, replacement: Any, *others: ModuleType | None) -> None:
    """Set `owner.name`, and each copy that `from ... import` has left in fairseq or in `others`."""
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    if isinstance(owner, type):  # nothing imports a method
        return
    # A user's plugin may import from fairseq first, and then load ours.
    user_dirs = map(os.path.basename, getattr(utils.import_user_module, "memo", ()))
    packages = _IMPORTERS.union(user_dirs) - {"fairseq_plugins"}
    importers = [module for key, module in sys.modules.items() if key.split(".")[0] in packages]
    for holder in filter(None, (*importers, *others)):
        if vars(holder).get(name) is original:
            setattr(holder, name, replacement)


@contextlib.contextmanager
def replaced(owner: Any, name: str, replacement: Any, *others: ModuleType | None) -> Iterator[None]:
    """`replace`, for as long as the context lasts."""
    original = getattr(owner, name)
    replace(owner, name, replacement, *others)
    try:
        yield
    finally:
        replace(owner, name, original, *others)
