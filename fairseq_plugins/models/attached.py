"""How a `PackedBatch` gets from the trainer to the model, past any task and criterion.

It hangs on the source tokens that it was made from. So the arguments of the model stay fairseq's,
and a criterion that changes the tokens, as for noise or R-Drop, can't leave a stale one behind.
"""

from torch import Tensor

from fsdp_mt.batching.packed import PackedBatch
from fsdp_mt.torch_compat import version_of

_KEY = "_packed"


def attach(batch: PackedBatch, source: Tensor, target: Tensor) -> None:
    vars(source)[_KEY] = batch, target, version_of(source), version_of(target)


def attached(source: Tensor | None, target: Tensor | None) -> PackedBatch | None:
    """The batch that was made from these very tensors, unless they have changed since."""
    if source is None or target is None or _KEY not in vars(source):
        return None
    batch, original, *versions = vars(source)[_KEY]
    is_same = original is target and versions == [version_of(source), version_of(target)]
    return batch if is_same else None
