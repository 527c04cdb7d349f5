"""Each direction's share of the sentences and its loss, in batches that mix directions."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from fairseq import utils
from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion
from fairseq.data import Dictionary
from fairseq.logging import metrics

from fairseq_plugins.criterions.fused_cross_entropy import (
    LOSS_RECEIVER,
    FusedLabelSmoothedCrossEntropy,
)
from fairseq_plugins.data.tagged import TaggedDataset
from fsdp_mt.distributed.collectives import all_gather_objects

_STOCK_CRITERIONS = (CrossEntropyCriterion, LabelSmoothedCrossEntropyCriterion)

# fairseq's collaters sort a batch, and the id is all that each of them carries along with a row.
_IDS_PER_DIRECTION = 2**48

_Result = tuple[torch.Tensor, int, dict[str, Any]]  # the loss, the sample size and the log


def reports_losses(criterion: Any) -> bool:
    """Whether its loss is known to be a sum over the target's tokens."""
    return type(criterion) in (*_STOCK_CRITERIONS, FusedLabelSmoothedCrossEntropy)


class DirectionLog:
    """Its sums travel in the criterion's log, and so need no collective of their own."""

    def __init__(self, names: Sequence[str], criterion: Any, dictionary: Dictionary) -> None:
        self._names = list(names)
        self._pad = dictionary.pad()
        self._kept: list[dict[str, Any]] = []
        self._has_losses = reports_losses(criterion)
        if type(criterion) in _STOCK_CRITERIONS:
            criterion.compute_loss = functools.partial(_by_token, criterion.compute_loss)

    def tag(self, dataset: Any, names: Iterable[str]) -> None:
        """Have a joint dataset's corpora, which have these directions, mark their sentences."""
        offsets = (self._names.index(name) * _IDS_PER_DIRECTION for name in names)
        dataset.datasets = [
            corpus if isinstance(corpus, TaggedDataset) else TaggedDataset(corpus, offset)
            for corpus, offset in zip(dataset.datasets, offsets, strict=True)
        ]

    def count(self, step: Callable[[dict[str, Any]], _Result], sample: dict[str, Any]) -> _Result:
        """Run a step on the sample, and add each direction's sums to its log."""
        ids = sample["id"]
        rows = torch.zeros(len(ids), 3, device=ids.device)  # sentences, tokens, loss
        rows[:, 0] = 1
        rows[:, 1] = sample["target"].ne(self._pad).sum(dim=1)
        untagged = {"id": ids % _IDS_PER_DIRECTION, LOSS_RECEIVER: rows[:, 2].copy_}
        loss, size, log = step(sample | untagged)
        sums = rows.new_zeros(len(self._names), 3).index_add_(0, ids // _IDS_PER_DIRECTION, rows)
        return loss, size, log | {"directions": sums}

    def set_aside(self, log: dict[str, Any]) -> None:
        """Take a step's sums out of its log, for a loop that would print them."""
        self._kept.append({"directions": log.pop("directions")})

    def log_what_was_set_aside(self) -> None:
        """All ranks must call it."""
        kept, self._kept = self._kept, []
        if dist.is_initialized():
            shares = all_gather_objects(utils.move_to_cpu(kept), dist.group.WORLD)
            kept = [log for share in shares for log in share]
        self.log(kept, with_shares=False)

    def log(self, logs: Sequence[dict[str, Any]], with_shares: bool) -> None:
        tables = [log["directions"] for log in logs if "directions" in log]
        if not tables:
            return
        sums = functools.reduce(operator.add, tables).tolist()
        total = sum(sentences for sentences, _, _ in sums)
        for name, (sentences, tokens, loss) in zip(self._names, sums, strict=True):
            if with_shares and total:
                metrics.log_scalar(f"share_{name}", sentences / total, total, 2200, round=3)
            if self._has_losses:
                bits = loss / tokens / math.log(2) if tokens else None
                metrics.log_scalar(f"loss_{name}", bits, tokens, 2100, round=3)


def _by_token(
    compute_loss: Callable[..., Any], model: Any, output: Any, sample: Any, reduce: bool = True
) -> tuple[torch.Tensor, ...]:
    """A stock criterion's `compute_loss`, which sums its tokens' losses only after telling them."""
    if not reduce or LOSS_RECEIVER not in sample:
        return compute_loss(model, output, sample, reduce=reduce)
    losses = compute_loss(model, output, sample, reduce=False)
    sample[LOSS_RECEIVER](losses[0].detach().view(len(sample["target"]), -1).sum(dim=1))
    return tuple(loss.sum() for loss in losses)
