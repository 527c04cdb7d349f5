"""Has forked data workers give up the pages of their rank that they have no use for.

A worker shares its rank's pages until the rank writes to them, and from then on keeps the old ones
alive. One update writes to all of the optimizer's state, and on a CPU rank to most of the heap.
All that is done about it here happens in the worker, so the rank's own memory is never at risk.
"""

import ctypes
import gc
import inspect
import mmap
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import dataloader

from fsdp_mt.torch_compat import tree_leaves

_sources: weakref.WeakKeyDictionary[Any, Callable[[Any], Any]] = weakref.WeakKeyDictionary()
_forking = threading.local()


def keep_from_workers(owner: Any, tensors_of: Callable[[Any], Any]) -> None:
    """While `owner` lives, new data workers drop the storages of `tensors_of(owner)`.

    That may return nested containers, with other things among the tensors. A worker that read such
    a tensor would find zeros. Other forked processes keep everything.
    """
    _sources[owner] = tensors_of


def _before_fork() -> None:
    """fairseq passes no `worker_init_fn`, so a data worker is known by who forks it."""
    _forking.storages = None
    callers = (frame.f_globals for frame, _ in traceback.walk_stack(inspect.currentframe()))
    if _sources and any(names is vars(dataloader) for names in callers):
        tensors = tree_leaves([find(owner) for owner, find in list(_sources.items())])
        _forking.storages = {each.untyped_storage() for each in tensors if _is_pageable(each)}


def _is_pageable(tensor: Any) -> bool:
    """Pinned memory belongs to CUDA's driver, which a forked process may not even ask about it."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and tensor.is_cpu and not tensor.is_pinned()


def _in_parent() -> None:
    _forking.storages = None


def _in_child() -> None:
    if _forking.storages is None:
        return
    gc.freeze()  # a collection would write to every inherited object, and so copy its page
    for storage in _forking.storages:
        _drop_pages(storage.data_ptr(), storage.nbytes())
    if hasattr(_libc, "malloc_trim"):  # only glibc has it
        _libc.malloc_trim(ctypes.c_size_t(0))


def _drop_pages(address: int, size: int) -> None:
    """The pages at both ends stay, as other data may lie on them."""
    start = address + -address % mmap.PAGESIZE
    length = (address + size - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0:  # if the system refuses, the pages stay, and the log counts them
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


if sys.platform == "linux":  # elsewhere workers are spawned, and inherit nothing
    _libc = ctypes.CDLL(None)
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
