"""A micro-batch's forward pass, loss and backward pass, as a graph on static buffers."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fsdp_mt.batching.packed import PackedBatch
from fsdp_mt.batching.shape import Shape
from fsdp_mt.checkpoint_activations.surroundings import Surroundings
from fsdp_mt.graphs.graph import Graph
from fsdp_mt.sharding import FullyShardedDataParallel
from fsdp_mt.sharding.tree import Tree
from fsdp_mt.torch_compat import foreach_norm, foreach_zero_

logger = logging.getLogger(__name__)

# From a batch and its labels, the loss to differentiate and then whatever else is wanted.
LossOf = Callable[[PackedBatch, Tensor], Sequence[Tensor]]

# Kernels that sum in no fixed order stay far below these, and a wrong dropout mask far above.
_TOLERANCE = {2: 2e-2, 4: 1e-4}  # by the bytes of the compute type


class GraphedMicroBatch:
    """Adds each micro-batch's gradient to lasting sums. The tree must keep its units `whole`.

    Collectives stay outside the graph, as captured ones escape NCCL's watchdog. So they are also
    the same on ranks that replay and on those that don't.
    """

    def __init__(
        self, model: FullyShardedDataParallel, tree: Tree, loss_of: LossOf, shape: Shape
    ) -> None:
        self._model, self._tree, self._loss_of, self._shape = model, tree, loss_of, shape
        self._weight = torch.zeros((), device=tree.device)  # of the loss
        self._gradients = [shard.gradient for shard in tree.shards if shard.master.requires_grad]
        self._sums = [shard.new_whole() for shard in tree.shards if shard.master.requires_grad]
        self._tolerance = _TOLERANCE[model.compute_dtype.itemsize]
        self._graph: Graph | None = None
        self._is_checked = self._has_failed = self._is_first = False

    def begin_update(self) -> None:
        """Call this inside the tree's `update`."""
        self._tree.gather_all()
        foreach_zero_(self._sums)
        for gradient, whole in zip(self._gradients, self._sums, strict=True):
            gradient.whole_sum, gradient.used = whole, [False] * len(gradient.used)
        self._is_first = True

    def run(
        self, batch: PackedBatch, labels: Tensor, weight: float
    ) -> tuple[Sequence[Tensor], bool]:
        """What `loss_of` gives, and whether the graph has made it.

        Args:
            weight: the factor of the gradient: fp16's loss scale, or 0 for a dummy batch.
        """
        is_first, self._is_first = self._is_first, False
        self._weight.fill_(weight)
        if batch.row_shape != self._shape or self._has_failed:
            return self._eagerly(batch, labels), False
        if self._graph is None:
            return self._capture(batch, labels), False
        self._batch.buffer.copy_(batch.buffer)
        self._labels.copy_(labels)
        if not self._is_checked and is_first and weight:
            try:
                self._check(self._graph)
            except torch.OutOfMemoryError:
                self._give_up(
                    "THE CUDA GRAPH IS NOT USED: there is no memory for an eager pass beside it, "
                    "to check it by. This rank goes on eagerly. Lower --max-tokens."
                )
            self._weight.fill_(weight)
            foreach_zero_(self._sums)
        if not self._is_checked:
            return self._eagerly(batch, labels), False
        for gradient, used in zip(self._gradients, self._used, strict=True):
            gradient.used = used
        return [result.clone() for result in self._graph.replay()], True

    def _eagerly(self, batch: PackedBatch, labels: Tensor) -> list[Tensor]:
        with self._model.no_sync():
            results = self._loss_of(batch, labels)
            (results[0] * self._weight).backward()
        return [result.detach() for result in results]

    def _capture(self, batch: PackedBatch, labels: Tensor) -> Sequence[Tensor]:
        self._batch, self._labels = replace(batch, buffer=batch.buffer.clone()), labels.clone()
        self._graph = Graph(lambda: self._eagerly(self._batch, self._labels), self._tree.device)
        self._used = [gradient.used for gradient in self._gradients]
        return self._graph.first_results

    def _check(self, graph: Graph) -> None:
        """Compare a replay with an eager pass on the same batch, while the sums are still zeros.

        The replay takes its gradient away from the eager one, so that no second set is needed.
        """
        surroundings = Surroundings(self._model, [self._labels])
        with surroundings.as_they_were():
            expected = self._eagerly(self._batch, self._labels)[0]
        sizes = self._norms(expected)
        self._weight.neg_()
        with surroundings.as_they_were():
            errors = self._norms(graph.replay()[0] - expected)
        if not all(map(math.isfinite, sizes)):
            return  # fp16 has overflowed, so a later batch must tell
        ratios = [error / (size or 1) for error, size in zip(errors, sizes, strict=True)]
        if wrong := [ratio for ratio in ratios if not ratio <= self._tolerance]:
            self._give_up(
                "THE CUDA GRAPH IS WRONG: its loss or gradient differs from an eager pass's by "
                f"{max(wrong):.2g} of its size. No update has used it, and this rank goes on "
                "eagerly. Probably something in the model changes from one batch to the next."
            )
        else:
            self._is_checked = True
            logger.info("The graph equals an eager pass within %.2g, and takes over.", max(ratios))

    def _give_up(self, message: str) -> None:
        self._has_failed, self._graph = True, None
        logger.error(message)

    def _norms(self, loss: Tensor) -> list[float]:
        return torch.stack([loss.abs(), *foreach_norm(self._sums)]).tolist()
