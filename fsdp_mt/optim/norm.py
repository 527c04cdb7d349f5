"""The norm of gradients, which must not depend on how they were flattened."""

from collections.abc import Iterable

import torch

from fsdp_mt.optim import apex

# In one fp32 reduction over 1e8 elements, torch's CPU kernel comes out 1% low.
_BLOCK = 4096


def squared_norm(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    """The sum of all squares, as a float64 scalar on the tensors' device."""
    flats = [tensor.detach().reshape(-1) for tensor in tensors if tensor.numel()]
    if apex.serves(flats):
        return apex.norm(flats).double().square().sum()
    if not flats:
        return torch.zeros((), dtype=torch.float64)
    if all(flat.is_cuda and flat.dtype == torch.float32 for flat in flats):
        return torch.nn.utils.get_total_norm(flats).double().square()  # in blocks, by one kernel
    norms = []
    for flat in flats:
        whole = flat.numel() - flat.numel() % _BLOCK
        for blocks in (flat[:whole].view(-1, _BLOCK), flat[None, whole:]):
            if blocks.numel():
                norms.append(torch.linalg.vector_norm(blocks, dim=1, dtype=torch.float32))
    return torch.cat(norms).double().square().sum()
