"""An embedding whose gradient, under FSDP, has only the rows that the batch has used."""

import torch.nn.functional as F
from torch import Tensor, nn


class Embedding(nn.Embedding):
    def forward(self, input: Tensor, distinct: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """`distinct` is `input.unique(return_inverse=True)`, which would wait for the device."""
        if distinct is None or self.weight.grad_fn is None:
            return super().forward(input)  # a parameter's own gradient must be dense
        # Autograd adds the rows to the output projection's gradient, and makes no second table.
        # With `padding_idx` it would wait too. Padding is masked, so its gradient is 0 anyway.
        words, inverse = distinct
        return F.embedding(inverse, F.embedding(words, self.weight, sparse=True))
