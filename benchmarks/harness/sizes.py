"""The sizes of the models that the benchmarks train, and their arithmetic."""

from typing import NamedTuple


class Size(NamedTuple):
    layers: int  # on each side
    embed: int
    ffn: int
    heads: int

    def flags(self) -> str:
        return " ".join(
            f"--{side}-layers {self.layers} --{side}-embed-dim {self.embed} "
            f"--{side}-ffn-embed-dim {self.ffn} --{side}-attention-heads {self.heads}"
            for side in ("encoder", "decoder")
        )

    def weights(self, vocabulary: int) -> int:
        """In all its matrices, with one shared embedding."""
        pair_of_layers = 12 * self.embed**2 + 4 * self.embed * self.ffn
        return self.layers * pair_of_layers + vocabulary * self.embed

    def flops(self, vocabulary: int, source_tokens: int, target_tokens: int) -> int:
        """Of the matmuls with weights in a forward and a backward pass, without recomputation.

        Of a pair of layers, each token passes four projections of self-attention, two of
        cross-attention (a source token the key and the value), and one feed-forward block.
        """
        per_token = self.layers * (6 * self.embed**2 + 2 * self.embed * self.ffn)
        logits = vocabulary * self.embed * target_tokens
        return 6 * (per_token * (source_tokens + target_tokens) + logits)


THIN = Size(6, 16, 32, 2)
TINY = Size(2, 32, 64, 2)
BASE = Size(6, 512, 2048, 8)
BIG = Size(6, 1024, 4096, 16)
DEEP = BIG._replace(layers=30)
