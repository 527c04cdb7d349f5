"""Which modules of fairseq and Hydra are mended on import, and the loader that does it."""

import dataclasses
from collections import UserDict
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from _fsdp_mt_hook import compat

# These use dataclass instances as field defaults, which Python 3.11+ refuses if they have no hash.
_NEED_HASHABLE_CONFIGS = {
    "fairseq.dataclass.configs",
    "fairseq.models.transformer.transformer_config",
    "hydra.conf",
}

_AFTER_IMPORT: dict[str, Callable[[ModuleType], None]] = {
    "fairseq.dataclass.initialize": compat.add_fsdp_node,
    "fairseq.distributed.utils": compat.load_plugin_before_launch,
    "hydra._internal.hydra": compat.offer_recipes,
    "hydra._internal.utils": compat.report_real_cause,
    "hydra.core.plugins": compat.scan_plugins_by_import,
}


def find_mended(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """The spec of a module that needs mending, or None to leave it to Python."""
    if name not in _NEED_HASHABLE_CONFIGS and name not in _AFTER_IMPORT:
        return None
    spec = PathFinder.find_spec(name, path)
    if spec is None or spec.origin is None:
        return None
    spec.loader = _MendingLoader(name, spec.origin)
    return spec


class _MendingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if self.name in _NEED_HASHABLE_CONFIGS:
            code = self.get_code(self.name)
            assert code is not None
            exec(code, vars(module), _HashableDataclassScope(vars(module)))
            vars(module)["dataclass"] = dataclasses.dataclass
        else:
            super().exec_module(module)
            _AFTER_IMPORT[self.name](module)


class _HashableDataclassScope(UserDict[str, Any]):
    """A module's top-level scope, in which `dataclass` makes classes that hash by identity.

    Catching the name as the module binds it leaves `dataclasses` as it is for everyone else.
    """

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.data = namespace

    def __setitem__(self, name: str, value: Any) -> None:
        self.data[name] = _hashable_dataclass if value is dataclasses.dataclass else value


def _hashable_dataclass(cls: Any) -> Any:
    cls = dataclasses.dataclass(cls)
    cls.__hash__ = object.__hash__
    return cls
