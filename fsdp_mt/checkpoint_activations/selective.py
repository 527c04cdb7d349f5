"""The selective policy: matrix products are kept, and only the cheap operations are replayed.

torch's own selective checkpoint fails when a kept result is later changed in place, as fairseq's
attention does with its queries, and on a second backward pass. Here such a result is recomputed.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
_PRODUCTS = {_aten.mm.default, _aten.addmm.default, _aten.bmm.default, _aten.baddbmm.default}

_Handler = Callable[[Callable[[], torch.Tensor]], torch.Tensor]


class KeptProducts:
    """The results of one forward pass's matrix products, in order."""

    def __init__(self) -> None:
        self._results: list[torch.Tensor] = []

    @contextlib.contextmanager
    def record(self) -> Iterator[None]:
        results: list[torch.Tensor] = []

        def keep(compute: Callable[[], torch.Tensor]) -> torch.Tensor:
            results.append(compute())
            return results[-1]

        with _OnProduct(keep):
            yield
        # Detached here, above the dispatcher, they share the originals' version counters.
        self._results = [result.detach() for result in results]

    def reuse(self) -> TorchDispatchMode:
        results = iter(self._results)

        def look_up(compute: Callable[[], torch.Tensor]) -> torch.Tensor:
            kept = next(results, None)
            return compute() if kept is None or kept._version > 0 else kept.detach()

        return _OnProduct(look_up)


class _OnProduct(TorchDispatchMode):
    def __init__(self, handler: _Handler) -> None:
        super().__init__()
        self._handler = handler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS:
            return self._handler(lambda: func(*args, **(kwargs or {})))
        return func(*args, **(kwargs or {}))
