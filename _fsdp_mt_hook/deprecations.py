"""Hides the libraries' deprecation warnings in our commands, where a user can't act on them.

Importing fairseq causes the first ones, long before it reads `--user-dir`. So the command is known
by its command line, which a spawned rank has too. A forked data worker inherits the filters.
"""

import functools
import itertools
import os
import sys
import warnings

from _fsdp_mt_hook.folders import is_our_user_dir

# torch, fairseq and Hydra announce many deprecations as plain UserWarnings.
_WORDS = r"(?s).*(deprecat|will be removed|will no longer be supported)"


def hide() -> None:
    """A user's `-W` and PYTHONWARNINGS keep their precedence."""
    is_last = bool(sys.warnoptions)
    for category in (DeprecationWarning, PendingDeprecationWarning, FutureWarning):
        warnings.filterwarnings("ignore", category=category, append=is_last)
    warnings.filterwarnings("ignore", _WORDS, UserWarning, append=is_last)


@functools.cache
def hide_if_our_command() -> None:
    """Hydra's command counts as ours, as its config is read only after the imports."""
    if _program() == "fsdp-mt" or "hydra" in _fairseqs_command() or _names_the_plugin():
        hide()


def hide_if_fairseqs_command() -> None:
    """For the plugin, which a user's own plugin may have imported."""
    if _fairseqs_command():
        hide()


def _program() -> str:
    """Such as `fairseq-train`, also under `python -m fairseq_cli.train`."""
    folder, name = os.path.split(sys.argv[0] if sys.argv else "")
    package = os.path.basename(folder)
    return {"fairseq_cli": f"fairseq-{name}", "fsdp_mt_cli": "fsdp-mt"}.get(package, name)


def _fairseqs_command() -> str:
    return _program() if _program().startswith("fairseq-") else ""


def _names_the_plugin() -> bool:
    words = [part for word in sys.argv[1:] for part in word.split("=", 1)]
    given = (value for flag, value in itertools.pairwise(words) if flag == "--user-dir")
    return any(is_our_user_dir(folder) for value in given for folder in value.split(os.pathsep))
