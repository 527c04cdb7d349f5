"""Gives single modules of fairseq's a library as it once was. The library itself stays as it is."""

import re
from types import ModuleType, SimpleNamespace
from typing import Any

import bitarray.util
import numpy as np
import torch


def _view_of(library: ModuleType, **names: Any) -> ModuleType:
    """A module with all of the library's names, and these."""
    view = ModuleType(library.__name__)
    vars(view).update(vars(library), **names)
    return view


def _percentile(values: Any, points: Any, interpolation: Any = "linear") -> Any:
    return np.percentile(values, points, method=interpolation)


def _rindex(bits: Any, value: int = 1) -> int:
    return len(bits) - 1 - bits[::-1].index(value)


def torch_with_plain_version() -> ModuleType:
    """fairseq's encoder reads each part of the version as a number, so 2.11.0a0 ends it."""
    if re.fullmatch(r"\d+\.\d+\.\d+([.+].*)?", torch.__version__):
        return torch
    return _view_of(torch, __version__=".".join(re.findall(r"\d+", torch.__version__)[:3]))


OLD_NUMPY = _view_of(
    np, compat=SimpleNamespace(long=int), float=float, int=int, percentile=_percentile
)
OLD_BITARRAY_UTIL = _view_of(bitarray.util, rindex=_rindex)
