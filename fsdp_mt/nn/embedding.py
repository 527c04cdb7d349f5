"""An embedding whose gradient, under FSDP, has only the rows that the batch has used."""

import torch
import torch.nn.functional as F
from torch import nn


class Embedding(nn.Embedding):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.weight.grad_fn is None or not torch.is_grad_enabled():
            return super().forward(input)  # a parameter's own gradient must be dense
        # Autograd adds the rows to the output projection's gradient, and makes no second table.
        words, places = input.unique(return_inverse=True)
        return F.embedding(places, F.embedding(words, self.weight, self.padding_idx, sparse=True))
