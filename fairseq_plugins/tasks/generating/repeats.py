"""`--no-repeat-ngram-size`."""

from torch import Tensor, nn

from fsdp_mt.search.rules import forbid_repeats


class RepeatBlocker(nn.Module):
    """Without its CUDA extension, fairseq's takes padding for the latest tokens, and bans none."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, tokens: Tensor, lprobs: Tensor, batch: int, beam: int, step: int) -> Tensor:
        """`tokens` is (batch * beam, limit), and has `step` tokens after the decoder's start."""
        if step >= self.size:
            forbid_repeats(lprobs, tokens[:, 1 : step + 1], self.size)
        return lprobs
