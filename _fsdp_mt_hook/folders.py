"""Where the plugin and the recipes are, found without importing anything heavy."""

import importlib.util
import os


def user_dir() -> str:
    """The path for fairseq's `--user-dir`."""
    return _folder_of("fairseq_plugins")


def recipes_dir() -> str:
    """A wheel has the recipes inside the command's package, and a checkout beside it."""
    package = _folder_of("fsdp_mt_cli")
    inside = os.path.join(package, "recipes")
    return inside if os.path.isdir(inside) else os.path.join(os.path.dirname(package), "recipes")


def _folder_of(package: str) -> str:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ImportError(f"The package {package} is missing. Install fsdp-mt again.")
    return os.path.dirname(spec.origin)


def is_our_user_dir(path: str | None) -> bool:
    """Known by a file of ours, since it may be a checkout's copy and not the installed one."""
    return path is not None and os.path.isfile(os.path.join(path, "fsdp-mt.marker"))
