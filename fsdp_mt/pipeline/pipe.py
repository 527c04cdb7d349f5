"""fairscale's `Pipe`, for named tensors whose shapes change with every batch."""

import threading
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from fairscale.nn.pipe import Pipe, is_recomputing, microbatch
from fairscale.nn.pipe.worker import Task, join_workers
from torch import Tensor, nn

from fsdp_mt.errors import PipelineError

Tensors = dict[str, Tensor]


class Spec(NamedTuple):
    """What a tensor must be like. A name stands for a size that the micro-batch decides."""

    shape: tuple[str | int, ...]
    dtype: torch.dtype


class Stage(NamedTuple):
    run: Callable[[Tensors], Tensors]
    gives: Mapping[str, Spec]  # what goes on, of all that `run` returns; at least one float tensor
    device: torch.device  # where `run` finds its weights


class CheckedPipe(Pipe):
    """Cuts a batch into micro-batches by its rows, and checks them at both ends of each stage.

    No shape is remembered. Each micro-batch carries a label, which says what its own must be.

    Args:
        takes: the batch's tensors. Their shapes must have every name that the stages use.
    """

    def __init__(
        self, takes: Mapping[str, Spec], stages: Sequence[Stage], chunks: int, checkpoint: str
    ) -> None:
        names = [size for spec in takes.values() for size in spec.shape if isinstance(size, str)]
        label = _Label(list(dict.fromkeys(names)))
        borders = [_floats_first(specs) for specs in (takes, *(stage.gives for stage in stages))]
        partitions = [
            _Partition(number, stage, borders[number], borders[number + 1], label)
            for number, stage in enumerate(stages)
        ]
        with warnings.catch_warnings():
            # It recommends torch's copy of itself, which torch has since removed.
            warnings.filterwarnings("ignore", "fairscale.nn.Pipe has been upstreamed")
            super().__init__(
                nn.Sequential(*partitions),
                [1] * len(stages),
                devices=[stage.device for stage in stages],
                chunks=chunks,
                checkpoint=checkpoint,
            )
        self._takes, self._gives, self._label = borders[0], borders[-1], label
        queues = self.pipeline.in_queues, self.pipeline.out_queues
        weakref.finalize(self, _end_threads, set(map(_thread_between, *queues)), *queues)

    def forward(self, batch: Tensors) -> Tensors:
        if any(torch.is_autocast_enabled(device.type) for device in self.devices):
            raise PipelineError(
                "Autocast doesn't reach the threads that run a pipeline's stages. Cast the "
                "weights instead, as --bf16 and --fp16 do."
            )
        rows = {name: batch[name].size(0) for name in self._takes}
        if len(set(rows.values())) > 1 or 0 in rows.values():
            raise PipelineError(f"A batch's tensors need the same rows, and some, but have {rows}.")
        count = min(self.chunks, *rows.values())
        # Pipe finds the generator that a replay needs by the device of the first tensor.
        cut = [batch[name].to(self.devices[0]).tensor_split(count) for name in self._takes]
        parts = [
            microbatch.Batch((*tensors, self._label.write(number, tensors, self._takes)), number)
            for number, tensors in enumerate(zip(*cut, strict=True))
        ]
        if self.checkpoint == "except_last":
            self.pipeline.checkpoint_stop = count - 1
        self.pipeline.run(parts)
        return {
            name: torch.cat([part[place] for part in parts])
            for place, name in enumerate(self._gives)
        }


class _Label:
    """A micro-batch's number and named sizes, as the shape of a tensor without elements.

    Only tensors can travel through Pipe, and reading values from a GPU would make the host wait.
    """

    def __init__(self, names: list[str]) -> None:
        self._names = names

    def write(self, number: int, tensors: Sequence[Tensor], specs: Mapping[str, Spec]) -> Tensor:
        sizes: dict[str | int, int] = {}
        for tensor, spec in zip(tensors, specs.values(), strict=True):
            sizes = dict(zip(spec.shape, tensor.shape, strict=False)) | sizes
        shape = (0, number, *(sizes.get(name, 0) for name in self._names))
        return tensors[0].new_empty(shape, dtype=torch.uint8)

    def read(self, label: Tensor) -> tuple[int, dict[Any, int]]:
        _, number, *sizes = label.shape
        return number, dict(zip(self._names, sizes, strict=True))


class _Partition(nn.Module):
    """A stage as Pipe calls it: with a tuple of tensors, of which the last is the label."""

    def __init__(
        self,
        number: int,
        stage: Stage,
        takes: Mapping[str, Spec],
        gives: Mapping[str, Spec],
        label: _Label,
    ) -> None:
        super().__init__()
        self._number, self._stage, self._label = number, stage, label
        self._takes, self._gives = takes, gives

    def forward(self, arrived: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        # Pipe has moved them between GPUs, but takes all CPU devices for one.
        *tensors, label = (tensor.to(self._stage.device) for tensor in arrived)
        inputs = dict(zip(self._takes, tensors, strict=True))
        self._check("was given", inputs, self._takes, label)
        outputs = self._stage.run(inputs)
        self._check("made", outputs, self._gives, label)
        leaving = [outputs[name] for name in self._gives]
        if is_recomputing():
            leaving = [_asking_for_gradient(tensor) for tensor in leaving]
        return (*leaving, label)

    def _check(self, verb: str, tensors: Tensors, specs: Mapping[str, Spec], label: Tensor) -> None:
        number, sizes = self._label.read(label)
        for name, spec in specs.items():
            shape, tensor = tuple(sizes.get(size, size) for size in spec.shape), tensors[name]
            if tensor.shape != shape or tensor.dtype != spec.dtype:
                raise PipelineError(
                    f"In micro-batch {number}, stage {self._number} ({self._stage.device}) {verb} "
                    f"{name} of shape {tuple(tensor.shape)} in {tensor.dtype}, but it must have "
                    f"shape {shape} in {spec.dtype}."
                )


# After a replay, Pipe pairs the outputs that ask for a gradient with the gradients of all outputs,
# by position. These two keep the pairs right, with masks among the outputs and with frozen layers.
def _floats_first(specs: Mapping[str, Spec]) -> dict[str, Spec]:
    return dict(sorted(specs.items(), key=lambda item: not item[1].dtype.is_floating_point))


def _asking_for_gradient(tensor: Tensor) -> Tensor:
    is_missing = tensor.is_floating_point() and not tensor.requires_grad
    return tensor.detach().requires_grad_() if is_missing else tensor


def _thread_between(in_queue: Any, out_queue: Any) -> threading.Thread:
    """Pipe keeps no handle on its threads, so this asks one for its own."""
    in_queue.put(Task(None, compute=threading.current_thread, finalize=None))
    thread: threading.Thread
    _, (_, thread) = out_queue.get()
    return thread


def _end_threads(
    threads: set[threading.Thread], in_queues: list[Any], out_queues: list[Any]
) -> None:
    """Pipe would do this in a destructor, which at exit waits for threads that no longer run."""
    join_workers(in_queues, out_queues)
    # They free their last batch after reporting their end, and would abort an exiting process.
    for thread in threads:
        thread.join()
    in_queues.clear()
    out_queues.clear()
