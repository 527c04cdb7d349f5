"""A CUDA graph, and what takes its place on a CPU."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fsdp_mt.errors import TrainingError

Work = Callable[[], Sequence[Tensor]]


class Graph:
    """Repeats the kernels of `work`, which must find its inputs in the same memory each time.

    Making one does the work once, for real. On a CPU, a replay calls `work` again.
    """

    def __init__(self, work: Work, device: torch.device) -> None:
        self._work = work
        self._graph = torch.cuda.CUDAGraph() if device.type == "cuda" else None
        if self._graph is None:
            self.first_results = list(work())
            self._results: Sequence[Tensor] = [result.clone() for result in self.first_results]
            return
        # That pass makes what can't be made under capture, such as handles and compiled kernels.
        stream, compute = torch.cuda.Stream(device), torch.cuda.current_stream(device)
        stream.wait_stream(compute)
        with torch.cuda.stream(stream):
            self.first_results = list(work())
        # Other threads go on calling CUDA: NCCL's watchdog, and the one that pins batches.
        try:
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._results = work()
        except RuntimeError as error:
            raise TrainingError(
                f"The micro-batch can't be captured as a CUDA graph: {error.__context__ or error}"
                "\nDrop --cuda-graph, and resume."
            ) from error
        compute.wait_stream(stream)

    def replay(self) -> Sequence[Tensor]:
        """The results, in memory that the next replay overwrites."""
        if self._graph is not None:
            self._graph.replay()
        else:
            for result, new in zip(self._results, self._work(), strict=True):
                result.copy_(new)
        return self._results
