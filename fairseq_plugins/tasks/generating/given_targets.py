"""`score` of fairseq's Python interface, whose batches have only sources."""

from collections.abc import Sequence
from typing import Any

import torch
from fairseq.sequence_scorer import SequenceScorer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fsdp_mt.errors import OptionError


class GivenTargets:
    """Takes a generator's place, and scores the translation that is given for each source."""

    def __init__(self, scorer: SequenceScorer, targets: Sequence[Tensor]) -> None:
        self._scorer, self._targets = scorer, targets

    def check_count(self, sources: int) -> None:
        if sources != len(self._targets):
            raise OptionError(
                f"score got {sources} sources and {len(self._targets)} targets. Give one target "
                "for each source."
            )

    def generate(
        self,
        models: Sequence[Any],
        sample: dict[str, Any],
        prefix_tokens: Tensor | None = None,
        bos_token: int | None = None,
        **unused: Any,
    ) -> Any:
        device = sample["net_input"]["src_tokens"].device
        targets = [self._targets[number].to(device) for number in sample["id"].tolist()]
        if prefix_tokens is not None:
            targets = list(map(torch.cat, zip(prefix_tokens, targets, strict=True)))
        start = targets[0].new_tensor([self._scorer.eos if bos_token is None else bos_token])
        shifted = [torch.cat([start, target[:-1]]) for target in targets]
        target, previous = (pad_sequence(x, True, self._scorer.pad) for x in (targets, shifted))
        inputs = sample["net_input"] | {"prev_output_tokens": previous}
        return self._scorer.generate(models, sample | {"net_input": inputs, "target": target})
