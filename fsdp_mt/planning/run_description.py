"""What the planner needs to know of a run."""

import math
from dataclasses import dataclass

from fsdp_mt.batching.shape import usual_shape

USUAL_LENGTH = 32  # of a sentence, in tokens


@dataclass(frozen=True)
class Stack:
    """The encoder or the decoder."""

    layers: int
    width: int
    hidden: int  # the width of the feed-forward block
    heads: int
    vocabulary: int
    source_width: int = 0  # of what a decoder attends to

    @property
    def attentions(self) -> int:
        return 2 if self.source_width else 1

    @property
    def layer_parameters(self) -> int:
        attention = 2 * self.width**2 + 6 * self.width  # with all its biases, and its norm
        keys_and_values = 2 * self.width * (self.width + self.source_width)
        feed_forward = 2 * self.width * self.hidden + self.hidden + 3 * self.width
        return self.attentions * attention + keys_and_values + feed_forward


@dataclass(frozen=True)
class Model:
    encoder: Stack
    decoder: Stack
    tables: int  # embeddings and output projection: 1 if all are tied, up to 3 if none is
    hidden_copies: int = 1  # that backward needs: two with GELU or activation dropout
    dictionaries: int = 1  # that the task holds

    @property
    def stacks(self) -> tuple[Stack, Stack]:
        return self.encoder, self.decoder

    @property
    def projection_parameters(self) -> int:
        return self.decoder.vocabulary * self.decoder.width

    @property
    def root_parameters(self) -> int:
        source = self.encoder.vocabulary * self.encoder.width
        tables = [self.projection_parameters, source, self.projection_parameters][: self.tables]
        return sum(tables) + 2 * (self.encoder.width + self.decoder.width)

    @property
    def units(self) -> list[int]:
        """The parameters of each layer, and last of the root."""
        layers = [stack.layer_parameters for stack in self.stacks for _ in range(stack.layers)]
        return [*layers, self.root_parameters]

    @property
    def parameters(self) -> int:
        return sum(self.units)


@dataclass(frozen=True)
class Settings:
    ranks: int
    on_gpu: bool
    tokens: int  # in a rank's batch, on each side
    length: int  # of its sentences
    accumulation: int = 1
    itemsize: int = 4  # of the compute type
    sharded: bool = True
    reshard: bool = True
    offload: bool = False
    policy: str | None = None  # of recomputation
    offload_activations: bool = False
    fused_loss: bool = True
    ema: bool = False
    widens: bool = False  # whether 16-bit products go through fp32 kernels
    shard_group_size: int | None = None
    data_workers: int = 0  # those of training and of validation together
    keeps: str = "none"  # on the device, between micro-batches
    row_width: int = 0
    graphed: bool = False
    compiled: bool = False
    streamed: bool = False
    pairs: int = 0  # of the training text that is loaded at a time
    sources: int = 0

    @property
    def computed_tokens(self) -> int:
        """Of a side. Rows are computed with their gaps."""
        if not self.row_width:
            return self.tokens
        return math.prod(usual_shape(self.tokens, self.row_width, self.streamed))

    @property
    def keys(self) -> int:
        """That each query attends to, or is masked from."""
        return self.row_width or self.length

    @property
    def shards(self) -> int:
        """The ranks that together hold the model once."""
        return (self.shard_group_size or self.ranks) if self.sharded else 1

    def recomputed(self, layers: int) -> int:
        """How many of a stack's layers are."""
        period = int((self.policy or "").partition(":")[2] or 1)
        return len(range(0, layers, period)) if self.policy else 0
