"""Describes a fairseq model and its task in the plain terms that every target reads."""

import dataclasses
from collections.abc import Sequence
from enum import Enum
from typing import Any

import torch
from fairseq.models.transformer import TransformerModelBase

from fairseq_plugins.models.flat_options import flatten
from fairseq_plugins.tasks.translation import FsdpTranslationTask
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.errors import ExportError
from fsdp_mt.interop.target import Framing, Source

# They have done their work once the weights exist.
_SPENT = {
    "checkpoint_activations": False,
    "offload_activations": False,
    "encoder_embed_path": None,
    "decoder_embed_path": None,
    "encoder_layers_to_keep": None,
    "decoder_layers_to_keep": None,
}


def describe(task: FsdpTranslationTask, model: Any, pairs: Sequence[Pair]) -> Source:
    if not isinstance(model, TransformerModelBase):
        raise ExportError(
            f"The model is a {type(model).__name__}. Only fsdp_transformer and fairseq's "
            "transformer can be exported."
        )
    options = {
        name: value.value if isinstance(value, Enum) else value
        for name, value in flatten(dataclasses.asdict(model.cfg)).items()
        if not name.endswith("_name")
    }
    return Source(
        options=options | _SPENT,
        weights=model.state_dict(),
        source_symbols=task.source_dictionary.symbols,
        target_symbols=task.target_dictionary.symbols,
        subwords=task.subwords,
        languages=list(task.langs),
        pairs=list(pairs),
        framing=lambda pair: framing_of(task.for_direction(pair)),
    )


def framing_of(task: Any) -> Framing:
    """Watch what a task for one direction does to a sentence, so as not to restate its rules."""
    eos, text = task.source_dictionary.eos(), task.source_dictionary.unk()
    dataset = task.build_dataset_for_inference([torch.tensor([text, eos])], [2])
    sample = dataset.collater([dataset[0]])
    tokens = sample["net_input"]["src_tokens"][0].tolist()
    start = task.inference_step(_StartOfSearch(eos), [], sample)
    return Framing(tokens[: tokens.index(text)], tokens[tokens.index(text) + 1 :], start)


@dataclasses.dataclass
class _StartOfSearch:
    """In place of a generator, it returns the tokens that a search would have to start with."""

    eos: int

    def generate(
        self, *unused: Any, prefix_tokens: Any = None, bos_token: int | None = None, **ignored: Any
    ) -> list[int]:
        forced = [] if prefix_tokens is None else prefix_tokens[0].tolist()
        return [self.eos if bos_token is None else bos_token, *forced]
