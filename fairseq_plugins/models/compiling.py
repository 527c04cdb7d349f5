"""`--compile-layers`: fused kernels for micro-batches of the usual shape."""

from typing import Any

import torch
from torch import nn

from fairseq_plugins.models.layers import DecoderLayer, EncoderLayer, use_torchs_dropout


def compile_model(model: nn.Module, criterion: Any, shape: Any) -> None:
    """Other shapes and validation stay eager, as each would take a compilation of its own."""
    use_torchs_dropout(model)
    for module in model.modules():
        if isinstance(module, EncoderLayer | DecoderLayer):
            module.compiled_shape = torch.Size(shape)
    if hasattr(criterion, "compiled_tokens"):
        criterion.compiled_tokens = torch.Size(shape).numel()
