"""Describes a fairseq model and its task in the plain terms that every target reads."""

import dataclasses
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import torch
from fairseq.data.multilingual.multilingual_utils import get_lang_tok
from fairseq.models.transformer import TransformerModelBase

from fairseq_plugins.config.flat_options import flatten
from fairseq_plugins.config.model_options import MARIAN_OPTIONS
from fairseq_plugins.inference.token_framing import TokenFraming
from fairseq_plugins.tasks.translation import FsdpTranslationTask
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.errors import ExportError
from fsdp_mt.interop.framing import EOS, PAD, Framing
from fsdp_mt.interop.trained_model import TrainedModel

# They have done their work once the weights exist.
SPENT_OPTIONS = {
    "checkpoint_activations": False,
    "offload_activations": False,
    "encoder_embed_path": None,
    "decoder_embed_path": None,
    "encoder_layers_to_keep": None,
    "decoder_layers_to_keep": None,
}


@torch.no_grad()
def describe(
    task: FsdpTranslationTask, model: Any, pairs: Sequence[Pair], task_state: Mapping[str, Any]
) -> TrainedModel:
    if not isinstance(model, TransformerModelBase):
        raise ExportError(
            f"The model is a {type(model).__name__}. Only fsdp_transformer and fairseq's "
            "transformer can be exported."
        )
    if any(
        len(each.indices) < len(each) for each in (task.source_dictionary, task.target_dictionary)
    ):
        raise ExportError(
            "The model's dictionary lists a symbol twice, with #fairseq:overwrite. An export needs "
            "a name of its own for each row."
        )
    options = {
        name: value.value if isinstance(value, Enum) else value
        for name, value in flatten(dataclasses.asdict(model.cfg)).items()
        if not name.endswith("_name")
    }
    options |= {name: bool(getattr(model.cfg, name, False)) for name in MARIAN_OPTIONS}
    framing = _framing(task)
    if options["starts_from_pad"]:
        framing.start[0] = PAD
    return TrainedModel(
        options=options | SPENT_OPTIONS,
        weights=model.state_dict(),
        positions={side: _positions(getattr(model, side)) for side in ("encoder", "decoder")},
        task_state=task_state,
        subwords=task.subwords,
        language_tokens={code: get_lang_tok(code, task.args.lang_tok_style) for code in task.langs},
        framing=framing,
        pairs=list(pairs),
    )


def _positions(stack: Any) -> torch.Tensor:
    length, table = stack.max_positions(), stack.embed_positions
    if table is None:
        return torch.zeros(length, stack.embed_tokens.embedding_dim)
    return table(torch.full((1, length), stack.dictionary.unk()))[0]


def _framing(task: Any) -> Framing:
    def spell(tokens: list[int], code: str, spec: str) -> list[str]:
        symbol = get_lang_tok(code, task.args.lang_tok_style, spec)
        return [EOS if token == task.source_dictionary.eos() else symbol for token in tokens]

    before, after, start = TokenFraming.of(task)
    encoder, decoder = (spec or "" for spec in task.args.langtoks["main"])
    side = "{source}" if encoder.startswith("src") else "{target}"
    return Framing(
        spell(before, side, encoder), spell(after, side, encoder), spell(start, "{target}", decoder)
    )
