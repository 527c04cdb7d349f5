"""The selective policy: the results of matmuls are kept, and the rest is replayed.

torch's own selective checkpoint fails when a kept result is later changed in place, as fairseq's
attention does with its queries, and on a second backward pass. Here such a result is recomputed.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fsdp_mt.torch_compat import UNSAFE_VIEW, TorchDispatchMode, onednn_linear, version_of

_aten = torch.ops.aten
_MATMULS = {_aten.mm.default, _aten.addmm.default, _aten.bmm.default, _aten.baddbmm.default}
if onednn_linear is not None:
    _MATMULS.add(onednn_linear.default)

_Handler = Callable[[Any, tuple[Any, ...], Callable[[], Any]], Any]  # operator, arguments, its call


class KeptMatmuls:
    """The results of one forward pass's matmuls, in order."""

    def __init__(self) -> None:
        # Each result, and the aliases of it that count their changes separately.
        self._results: list[list[torch.Tensor]] = []

    @contextlib.contextmanager
    def record(self) -> Iterator[None]:
        results: dict[int, list[torch.Tensor]] = {}  # by storage

        def keep(operator: Any, args: tuple[Any, ...], compute: Callable[[], Any]) -> Any:
            output = compute()
            if operator in _MATMULS:
                results[id(output.untyped_storage())] = [output]
            elif operator is UNSAFE_VIEW:  # how matmul restores batch dimensions
                results.get(id(args[0].untyped_storage()), []).append(output)
            return output

        with _Intercept(keep):
            yield
        # Detached here, above the dispatcher, they share the originals' version counters.
        self._results = [[alias.detach() for alias in aliases] for aliases in results.values()]

    def reuse(self) -> TorchDispatchMode:
        results = iter(self._results)

        def look_up(operator: Any, args: tuple[Any, ...], compute: Callable[[], Any]) -> Any:
            aliases = next(results, None) if operator in _MATMULS else None
            if aliases is None or any(map(version_of, aliases)):
                return compute()
            return aliases[0].detach()

        return _Intercept(look_up)


class _Intercept(TorchDispatchMode):
    def __init__(self, handler: _Handler) -> None:
        super().__init__()
        self._handler = handler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(func, args, lambda: func(*args, **(kwargs or {})))
