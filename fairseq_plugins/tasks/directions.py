"""Each direction's and each corpus's share of the sentences and its loss, in mixed batches."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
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
_IDS_PER_SOURCE = 2**40

_Result = tuple[torch.Tensor, int, dict[str, Any]]  # the loss, the sample size and the log


def reports_losses(criterion: Any) -> bool:
    """Whether its loss is known to be a sum over the target's tokens."""
    return type(criterion) in (*_STOCK_CRITERIONS, FusedLabelSmoothedCrossEntropy)


class LogRows:
    """The rows of a log's sums: one for each direction, and then for each of several corpora."""

    def __init__(self, directions: Sequence[str], corpora: Sequence[str] = ()) -> None:
        self.directions, self.corpora = list(directions), list(corpora) * (len(corpora) > 1)
        self._numbers = {name: number for number, name in enumerate(directions)}

    def id_offset(self, direction: str, corpus: str | None = None) -> int:
        """What a sentence's id has beyond its line."""
        earlier = self.corpora.index(corpus) if corpus and self.corpora else 0
        return (earlier * len(self.directions) + self._numbers[direction]) * _IDS_PER_SOURCE


class DirectionLog:
    """Its sums travel in the criterion's log, and so need no collective of their own."""

    def __init__(self, rows: LogRows, criterion: Any, dictionary: Dictionary) -> None:
        self.rows = rows
        self._pad = dictionary.pad()
        self._kept: list[dict[str, Any]] = []
        self.has_losses = reports_losses(criterion)
        if type(criterion) in _STOCK_CRITERIONS:
            criterion.compute_loss = functools.partial(_by_token, criterion.compute_loss)

    def tag(self, dataset: Any, names: Iterable[str]) -> None:
        """Have a joint dataset's corpora, which have these directions, mark their sentences."""
        offsets = map(self.rows.id_offset, names)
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
        untagged = {"id": ids % _IDS_PER_SOURCE, LOSS_RECEIVER: rows[:, 2].copy_}
        loss, size, log = step(sample | untagged)
        directions, corpora = len(self.rows.directions), len(self.rows.corpora)
        sums, sources = rows.new_zeros(directions + corpora, 3), ids // _IDS_PER_SOURCE
        if corpora:
            sums.index_add_(0, directions + sources // directions, rows)
            sources = sources % directions
        sums.index_add_(0, sources, rows)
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

    def log(
        self, logs: Sequence[dict[str, Any]], with_shares: bool, shown: Sequence[str] | None = None
    ) -> np.ndarray | None:
        """Returns each direction's sentences, tokens and loss. `shown` limits those it logs."""
        tables = [log["directions"] for log in logs if "directions" in log]
        if not tables:
            return None
        table, directions = functools.reduce(operator.add, tables), self.rows.directions
        sums = np.asarray(table.cpu() if torch.is_tensor(table) else table, np.float64)
        total = float(sums[: len(directions), 0].sum())
        rows = enumerate(directions) if shown is None else ((directions.index(n), n) for n in shown)
        corpora = enumerate((f"corpus_{name}" for name in self.rows.corpora), len(directions))
        for row, name in (*rows, *corpora):
            sentences, tokens, loss = sums[row].tolist()
            if with_shares and total:
                metrics.log_scalar(f"share_{name}", sentences / total, total, 2200, round=3)
            # A corpus need have no validation set.
            if self.has_losses and (tokens or row < len(directions)):
                bits = loss / tokens / math.log(2) if tokens else None
                metrics.log_scalar(f"loss_{name}", bits, tokens, 2100, round=3)
        return sums[: len(directions)]


def _by_token(
    compute_loss: Callable[..., Any], model: Any, output: Any, sample: Any, reduce: bool = True
) -> tuple[torch.Tensor, ...]:
    """A stock criterion's `compute_loss`, which sums its tokens' losses only after telling them."""
    if not reduce or LOSS_RECEIVER not in sample:
        return compute_loss(model, output, sample, reduce=reduce)
    losses = compute_loss(model, output, sample, reduce=False)
    sample[LOSS_RECEIVER](losses[0].detach().view(len(sample["target"]), -1).sum(dim=1))
    return tuple(loss.sum() for loss in losses)
