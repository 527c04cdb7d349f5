"""Proves on a CPU that a CUDA graph could stand in for each call of a `Graph`'s work.

A graph repeats the kernels that it has captured, with their shapes, scalars and addresses. So each
call must make just those of every other, and read no value.
"""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.harness.counters import count_operations


class _Trace(TorchDispatchMode):
    def __init__(self, alive):
        super().__init__()
        self.lines, self._made, self._alive = [], {}, alive

    def _describe(self, value):
        if isinstance(value, torch.Generator):
            raise AssertionError("a graph can draw only from the default generator")
        if not isinstance(value, torch.Tensor):
            return value
        storage = value.untyped_storage()
        self._alive.append(storage)  # so that no address comes twice
        origin = self._made.get(storage._cdata, ("lasting", storage.data_ptr()))
        return origin, value.shape, value.stride(), value.storage_offset(), value.dtype

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.lift_fresh.default:
            raise AssertionError("a graph would freeze this tensor, which the host has made")
        inputs = [self._describe(value) for value in tree_leaves((args, kwargs))]
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.lines.append((func, inputs))
            given = {
                x.untyped_storage()._cdata
                for x in tree_leaves((args, kwargs))
                if torch.is_tensor(x)
            }
            for tensor in filter(torch.is_tensor, tree_leaves(result)):
                if (storage := tensor.untyped_storage())._cdata not in given:
                    self._alive.append(storage)
                    self._made[storage._cdata] = ("made by", len(self.lines))
        return result


@contextlib.contextmanager
def traced_replays():
    """Gives a list of the traces, and fails at the first replay that a graph could not be."""
    from fsdp_mt.graphs.graph import Graph

    traces, alive, replay = [], [], Graph.replay

    def traced(graph):
        work, results = graph._work, []

        def watched():
            with _Trace(alive) as trace:
                tally = count_operations(lambda: results.extend(work()))
            assert not tally.reads, f"a graph can't read values: {tally.reads}"
            traces.append(trace.lines)
            for first, now in zip(traces[0], trace.lines, strict=False):
                assert first == now, f"a graph would repeat {first}, and not {now}"
            assert len(traces[0]) == len(trace.lines), "a graph would repeat other operators"
            return results

        with mock.patch.object(graph, "_work", watched):
            return replay(graph)

    with mock.patch.object(Graph, "replay", traced):
        yield traces
