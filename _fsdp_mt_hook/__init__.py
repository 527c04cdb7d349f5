"""The start-up hook: mends fairseq, fairscale and Hydra as they are imported.

`fairseq-train` imports fairseq before it reads `--user-dir`, and on Python 3.11+ that import fails.
So `fsdp_mt.pth` calls `install` in every interpreter of the environment, spawned ranks and data
workers included. This file therefore imports nothing that Python has not loaded already.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

# Taken before the seconds of imports, in which the parent may die. A fork has no entry of its own.
FIRST_PARENT = {os.getpid(): os.getppid()}


class _Finder:
    """Gives the few modules that need mending a loader that mends them."""

    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name == "omegaconf":
            # Both import this first. A finder that has since gone ahead of us, as pytest's does,
            # would load them unmended.
            sys.meta_path.remove(self)
            sys.meta_path.insert(0, self)
        if name in ("fairseq", "fairseq_plugins", "hydra"):
            from _fsdp_mt_hook.deprecations import hide_if_our_command

            hide_if_our_command()
        if not name.startswith(("fairscale.", "fairseq.", "fairseq_cli.", "hydra.")):
            return None
        from _fsdp_mt_hook.loader import find_mended

        return find_mended(name, path)


def install() -> None:
    """Register the hook, unless FSDP_MT_NO_HOOK is set."""
    installed = any(isinstance(finder, _Finder) for finder in sys.meta_path)
    if not installed and not os.environ.get("FSDP_MT_NO_HOOK"):
        sys.meta_path.insert(0, _Finder())
