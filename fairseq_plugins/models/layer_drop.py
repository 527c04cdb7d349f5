"""LayerDrop that skips the same layers on every rank."""

from collections.abc import Iterator

import numpy as np
from fairseq.modules.layer_drop import LayerDropModuleList
from torch import nn


class KeyedLayerDrop(LayerDropModuleList):
    """Draws from a key that the trainer sets for each update, and not from torch's generator.

    That generator's state depends on a rank's batch shapes, and ranks that skip different layers
    wait for each other's all-gathers for ever.
    """

    key: tuple[int, ...] | None = None

    def __iter__(self) -> Iterator[nn.Module]:
        if self.key is None or not self.training:
            return super().__iter__()
        draws = np.random.default_rng(self.key).random(len(self))
        layers = zip(nn.ModuleList.__iter__(self), draws, strict=True)
        return (layer for layer, draw in layers if draw > self.p)
