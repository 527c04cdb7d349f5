"""The side of the trainer that checkpoints see: state under the unsharded model's names."""

import functools
from pathlib import Path
from typing import Any

import torch
from fairseq.checkpoint_utils import prune_state_dict
from fairseq.trainer import Trainer as StockTrainer

from fairseq_plugins.training.persistence import optimizer_state, resume
from fairseq_plugins.training.persistence.capture import capture
from fsdp_mt.distributed import collectives
from fsdp_mt.sharding.shard_layout import Layout


class NamedStateTrainer(StockTrainer):
    _has_unsaved_validation = False

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout(self.get_model())

    @property
    def group(self) -> Any:
        is_alone = self.data_parallel_world_size == 1
        return collectives.SingleProcess() if is_alone else self.data_parallel_process_group

    def consolidate_optimizer(self) -> None:
        """`state_dict` does that."""

    def state_dict(self) -> dict[str, Any]:
        return self.checkpoint_state(gather=True)

    def checkpoint_state(self, gather: bool) -> dict[str, Any]:
        """What the trainer puts into a checkpoint. Under FSDP, every rank must call it.

        Args:
            gather: whether rank 0 gets whole tensors, or each rank a `Slice` of a sharded one.
        """
        self._has_unsaved_validation = False
        return capture(self, gather)

    def _weights(self, gather: bool) -> dict[str, Any]:
        weights, masters = self.get_model().state_dict(), optimizer_state.masters(self)
        for name, entry in self.layout.entries.items():
            weights[name] = masters.get(entry.name, weights[entry.name])
        return weights

    def load_checkpoint(self, filename: str, *args: Any, **kwargs: Any) -> dict[str, Any] | None:
        path = Path(filename)
        if not path.exists():
            return None
        return resume.restore(self, resume.read_together(path, self.group), path, *args, **kwargs)

    def upgraded(self, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Stored weights as this version of the model has them, pruned if its options say so."""
        self.get_model().upgrade_state_dict(weights)
        return prune_state_dict(weights, self.cfg.model)

    def weight_shapes(self) -> dict[str, torch.Size]:
        return {name: tensor.shape for name, tensor in self.get_model().state_dict().items()}

    def load_weights(self, weights: dict[str, torch.Tensor]) -> None:
        self.get_model().load_state_dict(weights, strict=True)
        for name, master in optimizer_state.masters(self).items():
            master.copy_(weights[name])
