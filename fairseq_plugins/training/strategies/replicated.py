"""Each rank holds the whole model, and fairseq's wrapper averages the gradients."""

import functools
from typing import Any

import torch
from fairseq.distributed import LegacyDistributedDataParallel
from fairseq.optim import FP16Optimizer
from torch.nn.parallel import DistributedDataParallel

from fairseq_plugins.checkpoints.contents import Weights
from fairseq_plugins.training.strategy import Strategy
from fsdp_mt.sharding.named_optimizer_state import split_among
from fsdp_mt.sharding.shard_layout import Layout


class Replicated(Strategy):
    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._is_reduced = False  # whether torch's wrapper has seen the update's last micro-batch

    def required_options(self) -> dict[str, Any]:
        # fairseq flattens 16-bit gradients GPU by GPU.
        return {} if self._on_gpu else {"common.fp16_no_flatten_grads": True}

    def drop_gradients(self) -> None:
        if self._torchs_wrapper is not None:  # whose hook is then in place
            self._is_reduced = False

    @functools.cached_property
    def _torchs_wrapper(self) -> DistributedDataParallel | None:
        wrapper = getattr(self.trainer.model, "module", None)
        if not isinstance(wrapper, DistributedDataParallel):
            return None
        wrapper.register_forward_pre_hook(self._note_call)
        return wrapper

    def _note_call(self, wrapper: Any, args: Any) -> None:
        self._is_reduced |= torch.is_grad_enabled() and wrapper.require_backward_grad_sync

    def reduce_gradients(self) -> None:
        """torch's wrapper reduces nothing if the task has called the model's parts instead."""
        if self._torchs_wrapper is not None and not self._is_reduced:
            self._reducer.all_reduce_grads()
        super().reduce_gradients()

    @functools.cached_property
    def _reducer(self) -> LegacyDistributedDataParallel:
        return LegacyDistributedDataParallel(self.trainer.get_model(), self.trainer.group)

    def clip(self, max_norm: float) -> float:
        return self.trainer.agreed_norm(self.trainer.clip_grad_norm(max_norm))

    def optimizer_layout(self) -> Layout:
        """fairseq's 16-bit optimizer steps fp32 copies of the weights."""
        layout, optimizer = self.trainer.layout, self.trainer.optimizer
        if isinstance(optimizer, FP16Optimizer):
            copies, originals = list(optimizer.params), optimizer.fp16_params
            if not optimizer.has_flat_params:
                for copy, original in zip(copies, originals, strict=True):
                    layout.add_copy(copy, [original])
            elif all(map(layout.entries_of, originals)):
                layout.add_copy(copies[0], originals)
        return layout

    def weights(self, gather: bool) -> Weights:
        weights, masters = self.trainer.get_model().state_dict(), self._masters()
        for name, entry in self.trainer.layout.entries.items():
            weights[name] = masters.get(entry.name, weights[entry.name])
        return weights

    def weight_shapes(self) -> dict[str, torch.Size]:
        return {name: each.shape for name, each in self.trainer.get_model().state_dict().items()}

    def load_weights(self, weights: Weights) -> None:
        self.trainer.get_model().load_state_dict(weights, strict=True)
        for name, master in self._masters().items():
            master.copy_(weights[name])

    def _masters(self) -> Weights:
        """The fp32 weights, by first name, that a 16-bit run keeps in its optimizer."""
        layout, optimizer = self.optimizer_layout(), self.trainer.optimizer
        found: Weights = {}
        for param in optimizer.params if isinstance(optimizer, FP16Optimizer) else ():
            if entries := layout.entries_of(param):
                found |= split_among(param.detach(), entries)
        return found
