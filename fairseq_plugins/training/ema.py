"""`--store-ema` for any model, sharded or not."""

from typing import Any

import torch
from torch import nn

from fairseq_plugins.checkpoints.reading import open_checkpoint
from fairseq_plugins.config.settings import EmaSettings
from fsdp_mt.errors import CheckpointError
from fsdp_mt.sharding.shard_layout import Layout


class Ema:
    """A moving average of this rank's slices, in fp32, with the interface of fairseq's `EMA`.

    That one copies the model, which FSDP forbids. It also loses a pre-norm Transformer's final
    norms, and decays a tied weight once for each of its names.
    """

    fp32_params = None

    def __init__(self, model: nn.Module, settings: EmaSettings, trust: bool) -> None:
        self._layout = Layout(model)
        self._settings = settings
        self._decay = settings.ema_decay
        self._averages = {
            name: tensor.to(
                torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True
            )
            for name, tensor in self._layout.local_state().items()
        }
        if settings.ema_seed_model is not None:
            seed = open_checkpoint(settings.ema_seed_model, trust=trust).average_as_trained
            if seed is None:
                raise CheckpointError(f"{settings.ema_seed_model} was trained without --store-ema.")
            self.restore(seed)

    def step(self, model: nn.Module, updates: int) -> None:
        self._decay = 0 if updates < self._settings.ema_start_update else self._settings.ema_decay
        if updates % max(1, self._settings.ema_update_freq):
            return
        for name, tensor in self._layout.local_state().items():
            average = self._averages[name]
            if tensor.is_floating_point():
                average.lerp_(tensor.to(average), 1 - self._decay)
            else:
                average.copy_(tensor)

    def tensors(self) -> list[torch.Tensor]:
        return list(self._averages.values())

    def get_decay(self) -> float:
        return self._decay

    def get_model(self) -> "Ema":
        """fairseq asks for the model only to take its state dict."""
        return self

    def state_dict(self, gather: bool = True) -> dict[str, Any]:
        return self._layout.state_dict(self._averages, gather)

    def restore(self, weights: dict[str, torch.Tensor], build_fp32_params: bool = False) -> None:
        self._layout.load_state_dict(weights, self._averages)
