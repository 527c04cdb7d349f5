"""Takes the second copy of its weights out of fairseq's encoder layer.

The copies serve only an inference fast path, but they are parameters: they would be sharded, sent
and saved, with Adam's moments. Stock fairseq makes them anew when it loads a file without them.
"""

from typing import Any

import torch
from fairseq.modules.transformer_layer import TransformerEncoderLayerBase
from torch import nn

from fairseq_plugins.checkpoints.stock_state import FAST_PATH_COPIES

_stock_init = TransformerEncoderLayerBase.__init__
_NO_COPY = torch.empty(0)


def init_without_copies(self: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Plain, empty tensors keep the copies' names, as TorchScript compiles the fast path too."""
    _stock_init(self, *args, **kwargs)
    for name in FAST_PATH_COPIES:
        delattr(self, name)
        setattr(self, name, _NO_COPY)


def load_without_copies(
    self: nn.Module, state_dict: dict[str, Any], prefix: str, *args: Any
) -> None:
    """Loads files with or without the copies, and leaves the fast path switched off."""
    for name in FAST_PATH_COPIES:
        state_dict.pop(prefix + name, None)
    nn.Module._load_from_state_dict(self, state_dict, prefix, *args)
