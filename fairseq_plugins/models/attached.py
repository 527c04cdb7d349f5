"""How a `PackedBatch` gets from the trainer to the model, past any task and criterion.

It hangs on the source tokens that it was made from. So the arguments of the model stay fairseq's,
and a criterion that changes the tokens, as for noise or R-Drop, can't leave a stale one behind.
"""

from torch import Tensor

from fsdp_mt.batching.packed import PackedBatch


def attach(batch: PackedBatch, source: Tensor, target: Tensor) -> None:
    vars(source)["_packed"] = batch, target, source._version, target._version


def attached(source: Tensor | None, target: Tensor | None) -> PackedBatch | None:
    """The batch that was made from these very tensors, unless they have changed since."""
    if source is None or target is None or not hasattr(source, "_packed"):
        return None
    batch, original, *versions = source._packed
    return batch if original is target and versions == [source._version, target._version] else None
