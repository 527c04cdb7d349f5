"""Runs a module's top level with a stand-in for something that it imports.

Catching the name as the module binds it leaves the library as it is for everyone else.
"""

import dataclasses
from collections import UserDict
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

StandIn = Callable[[Any], Any]  # gives back every value but the one that it stands in for


def execute(code: CodeType, module: ModuleType, stand_in: StandIn) -> None:
    scope = _Scope(vars(module), stand_in)
    exec(code, vars(module), scope)
    vars(module).update(scope.originals)


def hashable_dataclasses(value: Any) -> Any:
    """Python 3.11+ refuses a dataclass instance as a field's default if it has no hash."""

    def dataclass(cls: Any) -> Any:
        cls = dataclasses.dataclass(cls)
        cls.__hash__ = object.__hash__
        return cls

    return dataclass if value is dataclasses.dataclass else value


def optional_torchscript(value: Any) -> Any:
    """torch 2.16 has removed `torch.jit.script`. The functions compute the same uncompiled."""
    is_torch = isinstance(value, ModuleType) and value.__name__ == "torch"
    if not is_torch or hasattr(value.jit, "script"):
        return value
    return _Overlay(value, jit=_Overlay(value.jit, script=lambda function: function))


class _Overlay:
    def __init__(self, module: ModuleType, **attributes: Any) -> None:
        vars(self).update(attributes, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _Scope(UserDict[str, Any]):
    def __init__(self, namespace: dict[str, Any], stand_in: StandIn) -> None:
        self.data, self._stand_in = namespace, stand_in
        self.originals: dict[str, Any] = {}

    def __setitem__(self, name: str, value: Any) -> None:
        self.data[name] = self._stand_in(value)
        if self.data[name] is not value:
            self.originals[name] = value
