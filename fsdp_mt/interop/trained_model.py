"""What an export starts from: a trained model, free of fairseq's classes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.subwords import Subwords
from fsdp_mt.corpus.tags import tags_among
from fsdp_mt.interop.framing import Framing

_MOST_PAIRS_NAMED = 12
# Each adds or drops a part for which an export has no place outside fairseq.
_FAIRSEQ_ONLY = (
    "adaptive_input",
    "adaptive_softmax_cutoff",
    "base_layers",
    "cross_self_attention",
    "no_cross_attention",
    "quant_noise_pq",
    "quant_noise_scalar",
)


@dataclass(frozen=True)
class TrainedModel:
    options: Mapping[str, Any]  # all of the stock Transformer's, by their flat names
    weights: dict[str, Tensor]
    positions: Mapping[str, Tensor]  # what the encoder and the decoder add: (length, embed_dim)
    task_state: Mapping[str, Any]  # as in docs/formats.md
    subwords: Subwords | None
    language_tokens: Mapping[str, str]  # by code
    framing: Framing
    pairs: list[Pair]  # that it was trained on

    @property
    def source_symbols(self) -> list[str]:
        return self.task_state["source_symbols"]

    @property
    def target_symbols(self) -> list[str]:
        return self.task_state["target_symbols"]

    @property
    def tags(self) -> dict[str, int]:
        """The source's id of each corpus's tag."""
        return tags_among(self.source_symbols)

    @property
    def note_on_tags(self) -> str:
        """A paragraph for a README whose function `translate` takes a tag."""
        if not self.tags:
            return ""
        return (
            f"The model has tags for these corpora: {', '.join(self.tags)}. To translate as for "
            f'one of them,\ncall `translate(lines, tag="{next(iter(self.tags))}")`.\n'
        )

    @property
    def trained_on(self) -> str:
        named = ", ".join(map(str, self.pairs[:_MOST_PAIRS_NAMED]))
        more = len(self.pairs) - _MOST_PAIRS_NAMED
        return f"{named} and {more:,} more directions" if more > 0 else named

    def split(self, text: str) -> list[str]:
        return self.subwords.encode([text])[0] if self.subwords else text.split()

    def fairseq_only_parts(self) -> Iterator[str]:
        """A sentence for each."""
        for name in filter(self.options.get, _FAIRSEQ_ONLY):
            yield f"It has --{name.replace('_', '-')}, which only the format fairseq keeps."
        for name in ("decoder_input_dim", "decoder_output_dim"):
            if self.options[name] != self.options["decoder_embed_dim"]:
                yield (
                    f"Its --{name.replace('_', '-')} is not the decoder's width, and only the "
                    "format fairseq keeps the projection between them."
                )
