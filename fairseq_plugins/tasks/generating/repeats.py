"""`--no-repeat-ngram-size`."""

from torch import Tensor, nn


class RepeatBlocker(nn.Module):
    """Without its CUDA extension, fairseq's takes padding for the latest tokens, and bans none."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, tokens: Tensor, lprobs: Tensor, batch: int, beam: int, step: int) -> Tensor:
        """`tokens` is (batch * beam, limit), and has `step` tokens after the decoder's start."""
        if step >= self.size:
            grams = tokens[:, 1 : step + 1].unfold(1, self.size, 1)  # (rows, places, size)
            would_repeat = (grams[:, :, :-1] == grams[:, -1:, 1:]).all(dim=2)
            rows, places = would_repeat.nonzero().unbind(1)
            lprobs[rows, grams[rows, places, -1]] = float("-inf")
        return lprobs
