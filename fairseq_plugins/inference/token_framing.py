"""The ids that a task puts around a text. They are seen on a sentence, not to restate its rules."""

import dataclasses
from typing import Any, NamedTuple

import torch


class TokenFraming(NamedTuple):
    before: list[int]  # the source, with its tag
    after: list[int]
    start: list[int]  # of the decoder: its first input, then any that it is made to choose

    @classmethod
    def of(cls, task: Any) -> "TokenFraming":
        eos, text = task.source_dictionary.eos(), task.source_dictionary.unk()
        dataset = task.build_dataset_for_inference([torch.tensor([text, eos])], [2])
        sample = dataset.collater([dataset[0]])
        tokens = sample["net_input"]["src_tokens"][0].tolist()
        start = task.inference_step(_StartOfSearch(eos), [], sample)
        return cls(tokens[: tokens.index(text)], tokens[tokens.index(text) + 1 :], start)


@dataclasses.dataclass
class _StartOfSearch:
    """In place of a generator, it returns the tokens that a search would have to start with."""

    eos: int

    def generate(
        self, *unused: Any, prefix_tokens: Any = None, bos_token: int | None = None, **ignored: Any
    ) -> list[int]:
        forced = [] if prefix_tokens is None else prefix_tokens[0].tolist()
        return [self.eos if bos_token is None else bos_token, *forced]
