"""Makes `cpu:0` and `cpu:1` as strict as two GPUs. torch itself forgets their numbers."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from fsdp_mt.pipeline.pipe import _Partition

aten = torch.ops.aten
_numbers = WeakIdKeyDictionary()  # by storage


def number_of(tensor):
    """None for a tensor that was made on plain `cpu`, which may meet any other."""
    return _numbers.get(tensor.untyped_storage())


class _Strict(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        numbers = {number_of(tensor) for tensor in inputs} - {None}
        if func is aten.copy_.default:
            return func(*args, **kwargs)
        assert len(numbers) <= 1, f"{func} mixes the devices {sorted(numbers)}"
        number = next(iter(numbers), None)
        if func is aten._to_copy.default and "device" in kwargs:
            is_cast = (
                kwargs["device"].index is None
                and kwargs.get("dtype", args[0].dtype) != args[0].dtype
            )
            number = number if is_cast else kwargs["device"].index
        result = func(*args, **kwargs)
        for tensor in tree_leaves(result):
            if torch.is_tensor(tensor) and number is not None:
                _numbers.setdefault(tensor.untyped_storage(), number)
        return result


@contextlib.contextmanager
def strict_devices():
    """Refuse operations on tensors of several devices, here and in the stages' threads."""
    forward, backward = _Partition.forward, torch.Tensor.backward

    def strict_forward(self, tensors):
        with _Strict():
            return forward(self, tensors)

    def lenient_backward(loss):
        """Autograd sends gradients to their tensors' devices, and those have no number."""
        with _disable_current_modes():
            backward(loss)

    with (
        mock.patch.object(_Partition, "forward", strict_forward),
        mock.patch.object(torch.Tensor, "backward", lenient_backward),
        _Strict(),
    ):
        yield


def place_gradients(params):
    for param in params:
        if param.grad is not None:
            _numbers[param.grad.untyped_storage()] = number_of(param)
