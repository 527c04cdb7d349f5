"""A micro-batch with all that can be worked out from its tokens, so that no device is asked."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fsdp_mt import devices
from fsdp_mt.batching import rows
from fsdp_mt.batching.shape import Shape
from fsdp_mt.batching.side import Side
from fsdp_mt.nn.packing import Packing

_SIDES = ("source", "target")


@dataclass(frozen=True, eq=False)
class PackedBatch:
    """All its tensors lie in one buffer, which leaves a data worker and crosses the bus at once."""

    buffer: Tensor
    shapes: dict[str, tuple[int, ...]]  # of the tensors in the buffer, in their order
    padded_target: torch.Size  # (sentences, length), as the criterion has it
    lengths: np.ndarray  # (2, sentences): of the sources and the targets. They stay on the host
    row_shape: Shape | None  # if sentences share rows

    @classmethod
    def padded(
        cls, source: Tensor, target: Tensor, pad: int, device: torch.device
    ) -> "PackedBatch":
        """With a row for each sentence, from the host's padded inputs of the two stacks."""
        tensors = {
            f"{side}_{name}": tensor
            for side, grid in zip(_SIDES, (source, target), strict=True)
            for name, tensor in _describe_padded(grid, pad, device).items()
        }
        return cls._join(tensors, target.shape, _lengths(source, target, pad), None)

    @classmethod
    def in_rows(cls, source: Tensor, target: Tensor, pad: int, usual: Shape) -> "PackedBatch":
        """With several sentences in a row. Batches of one `row_shape` have the same `shapes`."""
        grids, lengths = (source.numpy(), target.numpy()), _lengths(source, target, pad)
        placement = rows.place(lengths, usual)
        sides = zip(_SIDES, grids, lengths, placement.starts, strict=True)
        tensors = {
            f"{side}_{name}": torch.from_numpy(array)
            for side, grid, sizes, starts in sides
            for name, array in _describe_rows(grid, pad, sizes, starts, placement).items()
        }
        del tensors["source_origins"]
        return cls._join(tensors, target.shape, lengths, placement.shape)

    @classmethod
    def _join(
        cls,
        tensors: dict[str, Tensor],
        padded_target: torch.Size,
        lengths: np.ndarray,
        row_shape: Shape | None,
    ) -> "PackedBatch":
        buffer = torch.cat([tensor.flatten() for tensor in tensors.values()])
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        return cls(buffer, shapes, padded_target, lengths, row_shape)

    def pin_memory(self) -> "PackedBatch":
        """torch's DataLoader calls this."""
        return replace(self, buffer=self.buffer.pin_memory())

    def to(self, device: torch.device) -> "PackedBatch":
        return replace(self, buffer=devices.upload_batch(self.buffer, device))

    @property
    def computed_tokens(self) -> int:
        return sum(self.shapes[f"{side}_tokens"][0] for side in _SIDES)

    @functools.cached_property
    def source(self) -> Side:
        return self._side("source")

    @functools.cached_property
    def target(self) -> Side:
        return self._side("target")

    def pack(self, padded: Tensor, fill: int = 0) -> Tensor:
        """From the padded targets, (sentences, length, ...), to the computed: (tokens, ...)."""
        if self.row_shape is None:
            return self.target.packing.pack(padded)
        flat = padded.flatten(end_dim=1)
        spare = (0, 0) * (flat.ndim - 1) + (0, 1)
        return F.pad(flat, spare, value=fill).index_select(0, self._tensors["target_origins"])

    def unpack(self, x: Tensor) -> Tensor:
        """The reverse of `pack`."""
        if self.row_shape is None:
            return self.target.packing.unpack(x)
        flat = x.new_zeros((self.padded_target.numel() + 1, *x.shape[1:]))
        flat = flat.index_copy(0, self._tensors["target_origins"], x)
        return flat[:-1].unflatten(0, self.padded_target)

    @functools.cached_property
    def _tensors(self) -> dict[str, Tensor]:
        parts = self.buffer.split([math.prod(shape) for shape in self.shapes.values()])
        return {
            name: part if len(shape) == 1 else part.view(shape)
            for (name, shape), part in zip(self.shapes.items(), parts, strict=True)
        }

    def _side(self, side: str) -> Side:
        tensors = self._tensors
        segments = tensors[f"{side}_segments"]
        indices = (tensors.get(f"{side}_{name}") for name in ("places", "holes", "spread"))
        shares_rows = self.row_shape is not None
        return Side(
            tensors[f"{side}_tokens"],
            tensors[f"{side}_positions"],
            segments,
            Packing(segments.shape, *indices),
            shares_rows,
            None if shares_rows else (tensors[f"{side}_words"], tensors[f"{side}_inverse"]),
        )


def _lengths(source: Tensor, target: Tensor, pad: int) -> np.ndarray:
    return np.stack([(grid.numpy() != pad).sum(axis=1) for grid in (source, target)])


def _describe_padded(grid: Tensor, pad: int, device: torch.device) -> dict[str, Tensor]:
    side = Side.of(grid, pad, packing := Packing.of(grid.eq(pad), device))
    words, inverse = side.tokens.unique(return_inverse=True)
    tensors = {
        **{"tokens": side.tokens, "positions": side.positions, "segments": side.segments},
        **{"places": packing.places, "holes": packing.holes, "spread": packing.tokens},
        **{"words": words, "inverse": inverse},
    }
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def _describe_rows(
    grid: np.ndarray, pad: int, sizes: np.ndarray, starts: np.ndarray, placement: rows.Placement
) -> dict[str, np.ndarray]:
    """`origins` are the tokens' places in the flattened `grid`. Gaps point just past its end."""
    origins = np.flatnonzero(grid != pad)
    steps = np.arange(len(origins)) - (sizes.cumsum() - sizes).repeat(sizes)
    places = starts.repeat(sizes) + steps

    def in_rows(values: np.ndarray, fill: int) -> np.ndarray:
        filled = np.full(math.prod(placement.shape), fill, np.int64)
        filled[places] = values
        return filled

    return {
        "tokens": in_rows(grid.ravel()[origins], pad),
        "positions": in_rows(pad + 1 + steps, pad),
        "segments": in_rows(placement.segments.repeat(sizes), 0).reshape(placement.shape),
        "origins": in_rows(origins, grid.size),
    }
