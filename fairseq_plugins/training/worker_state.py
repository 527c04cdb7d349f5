"""Names the tensors of a trainer that its data workers must not keep a copy of."""

from collections.abc import Iterator
from typing import Any

import torch

from fairseq_plugins.adapters.trainer_adapter import TrainerAdapter
from fairseq_plugins.tasks.translation import FsdpTranslationTask
from fairseq_plugins.training.ema import Ema
from fsdp_mt.host.worker_pages import keep_from_workers
from fsdp_mt.torch_compat import tree_leaves


def keep_state_from_workers(trainer: TrainerAdapter) -> None:
    keep_from_workers(trainer, _state)


def _state(trainer: TrainerAdapter) -> list[torch.Tensor]:
    """Looked up at each fork, since a step or a resume makes new tensors."""
    weights = list(trainer.get_model().parameters())
    found = tree_leaves([weights, *_holdings(trainer)])
    tensors = [each for each in found if isinstance(each, torch.Tensor)]
    tensors += [each.grad for each in tensors if each.is_leaf and each.grad is not None]
    if trainer.layout.shards or type(trainer.task) is FsdpTranslationTask:
        return tensors
    # Another task's dataset may run a model that is whole, as fairseq's backtranslation does.
    needed = {weight.untyped_storage() for weight in weights}
    return [each for each in tensors if each.is_sparse or each.untyped_storage() not in needed]


def _holdings(trainer: TrainerAdapter) -> Iterator[Any]:
    yield [(vars(shard), vars(shard.gradient)) for shard in trainer.layout.shards]
    optimizer, ema = trainer.parts_built_so_far()
    if optimizer is not None:
        parts = getattr(optimizer.optimizer, "optimizers", {"": optimizer})
        yield [vars(part.optimizer) for part in parts.values()]  # a composite one has several
    if isinstance(ema, Ema):
        yield ema.tensors()
