"""A micro-batch's way from the collater to the device, on which nothing waits for the device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from fairseq import utils

from fairseq_plugins.config.model_options import ROWS_NEED_OUR_MODEL
from fairseq_plugins.criterions.fused_cross_entropy import FusedLabelSmoothedCrossEntropy
from fairseq_plugins.models.attached import attach
from fairseq_plugins.models.transformer import FsdpTransformer
from fsdp_mt import devices
from fsdp_mt.batching.packed import PackedBatch
from fsdp_mt.batching.shape import Shape
from fsdp_mt.errors import OptionError

PACKED = "packed"  # a sample's key for its PackedBatch


@dataclass(frozen=True)
class Packer:
    """Adds a `PackedBatch` to a sample on the host."""

    pad: int
    device: torch.device
    rows: Shape | None

    @classmethod
    def for_run(
        cls, model: Any, criterion: Any, device: torch.device, rows: Shape | None
    ) -> "Packer | None":
        """None if neither the model nor the criterion has a use for it."""
        if isinstance(model, FsdpTransformer):
            return cls(model.decoder.padding_idx, device, rows)
        if rows is not None:
            raise OptionError(ROWS_NEED_OUR_MODEL)
        is_fused = isinstance(criterion, FusedLabelSmoothedCrossEntropy)
        return cls(criterion.padding_idx, device, None) if is_fused else None

    def __call__(self, sample: Any) -> Any:
        if not sample or PACKED in sample:
            return sample
        grids = _grids(sample)
        if grids is None:
            if self.rows is not None:
                raise OptionError(
                    "--row-width needs batches with src_tokens and prev_output_tokens in their "
                    "net_input, and this task's have none. Drop the option."
                )
            return sample
        source, target = (grid.cpu() for grid in grids)
        if self.rows is None:
            return sample | {PACKED: PackedBatch.padded(source, target, self.pad, self.device)}
        return sample | {PACKED: PackedBatch.in_rows(source, target, self.pad, self.rows)}


@dataclass(frozen=True)
class _CollateAndPack:
    collate: Callable[[Any], Any]
    pack: Packer

    def __call__(self, items: Any) -> Any:
        return self.pack(self.collate(items))


def pack_while_collating(iterator: Any, packer: Packer | None) -> None:
    """Leave the packing to the iterator's data workers."""
    collate = getattr(iterator, "collate_fn", None)
    if packer and collate and not isinstance(collate, _CollateAndPack):
        iterator.collate_fn = _CollateAndPack(collate, packer)


def upload(sample: Any, device: torch.device, dtype: torch.dtype) -> tuple[Any, PackedBatch | None]:
    """The sample on the device as fairseq would have it, and the batch that is attached to it."""

    def move(tensor: torch.Tensor) -> torch.Tensor:
        tensor = devices.upload_batch(tensor, device)
        return tensor.to(dtype) if tensor.dtype == torch.float32 else tensor

    sample = utils.apply_to_sample(move, sample)
    if not isinstance(sample, dict) or PACKED not in sample:
        return sample, None
    batch, inputs = sample.pop(PACKED).to(device), sample["net_input"]
    # Without a GPU it would be the caller's own tensor.
    inputs["src_tokens"] = inputs["src_tokens"].detach()
    attach(batch, inputs["src_tokens"], inputs["prev_output_tokens"])
    return sample, batch


def _grids(sample: Any) -> tuple[Any, Any] | None:
    """The padded tokens of the two stacks, if it is a sample for translation."""
    inputs = sample.get("net_input", {}) if isinstance(sample, dict) else {}
    grids = inputs.get("src_tokens"), inputs.get("prev_output_tokens")
    are_tokens = (torch.is_tensor(x) and x.ndim == 2 and x.dtype == torch.long for x in grids)
    return grids if all(are_tokens) else None
