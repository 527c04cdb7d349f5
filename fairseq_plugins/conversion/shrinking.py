"""Makes a smaller model from a trained one: with fewer symbols, fewer layers, or both."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fairseq.models import ARCH_MODEL_REGISTRY

from fairseq_plugins.checkpoints.contents import SUBWORD_KEYS, Checkpoint
from fairseq_plugins.checkpoints.reading import find_checkpoint
from fairseq_plugins.checkpoints.stock_state import without_copies
from fairseq_plugins.checkpoints.stored_languages import language_tokens
from fairseq_plugins.config.flat_options import flatten, option_types
from fairseq_plugins.conversion.exporting.description import SPENT_OPTIONS
from fairseq_plugins.conversion.importing.model_folder import (
    as_checkpoint,
    build_empty,
    write_folder,
)
from fairseq_plugins.finetuning.fixed_options import own_architecture
from fairseq_plugins.finetuning.growth import map_tables
from fairseq_plugins.inference.trained import open_trained
from fsdp_mt.corpus.draft import drafted
from fsdp_mt.corpus.resizing.trimming import trim
from fsdp_mt.corpus.resizing.usage import survey
from fsdp_mt.corpus.subwords import Subwords
from fsdp_mt.errors import CheckpointError, OptionError
from fsdp_mt.interop.pretrained_model import PretrainedModel
from fsdp_mt.serialization.stored_tensors import read_all

_SIDES = ("source_symbols", "target_symbols")
_VOCABULARY = (*_SIDES, *SUBWORD_KEYS, "hf_tokenizer", "hf_symbols")


class Size(NamedTuple):
    parameters: int
    symbols: int
    languages: int
    encoder_layers: int
    decoder_layers: int


def shrink(
    model: Path, out: Path, data: Sequence[Path], layers: Mapping[str, int], trust: bool = False
) -> tuple[Size, Size]:
    """Write the new folder `out`, whole or not at all. Returns the sizes before and after.

    Args:
        data: the folders whose pieces and languages to keep. Without any, all are kept.
        layers: how many to keep of the "encoder" and of the "decoder", where not all.
    """
    path = find_checkpoint(model)
    small = _describe(open_trained(path, trust))
    before = _size(small, path)
    for side, count in layers.items():
        small = _with_layers(small, side, count)
    if data:
        small = _with_symbols_of(small, data, path)
    small = dataclasses.replace(small, weights=read_all(small.weights))
    after = _size(small, path)
    with drafted(out, overwrite=False) as (draft, _):
        write_folder(as_checkpoint(small), draft)
    return before, after


def evenly_spaced(total: int, count: int) -> list[int]:
    """With the first, and with the last if there is room."""
    return [round(step * (total - 1) / max(1, count - 1)) for step in range(count)]


def _describe(checkpoint: Checkpoint) -> PretrainedModel:
    """Its weights stay on disk."""
    state: Any = checkpoint.task_state
    settings = checkpoint.language_settings
    stored = flatten(checkpoint.options("model"))
    if (name := own_architecture(stored)) is None:
        raise CheckpointError(f"{checkpoint.path} is no Transformer, so it can't be shrunk.")
    known = option_types(ARCH_MODEL_REGISTRY[name])
    options = {key: value for key, value in stored.items() if key in known and value is not None}
    return PretrainedModel(
        options=options | SPENT_OPTIONS | {"_name": name},
        weights=without_copies(checkpoint.weights),
        settings=settings,
        directions=state.get("directions") or settings["lang_pairs"],
        **{key: state.get(key) for key in _VOCABULARY},
    )


def _size(model: PretrainedModel, path: Path) -> Size:
    """It refuses weights that don't fit the options."""
    _, built = build_empty(as_checkpoint(model), str(path), "shrunk")
    return Size(
        parameters=sum(each.numel() for each in built.parameters()),
        symbols=len({*model.source_symbols, *model.target_symbols}),
        languages=len(model.settings["langs"]),
        encoder_layers=len(built.encoder.layers),
        decoder_layers=len(built.decoder.layers),
    )


def _with_layers(model: PretrainedModel, side: str, count: int) -> PretrainedModel:
    pattern = re.compile(rf"{side}\.layers\.(\d+)(\..+)")
    matches = {name: pattern.fullmatch(name) for name in model.weights}
    total = len({match[1] for match in matches.values() if match})
    if count > total:
        raise OptionError(f"--{side}-layers is {count}, but the model's {side} has only {total}.")
    places = {str(old): new for new, old in enumerate(evenly_spaced(total, count))}
    weights = {}
    for name, match in matches.items():
        if not match:
            weights[name] = model.weights[name]
        elif match[1] in places:
            weights[f"{side}.layers.{places[match[1]]}{match[2]}"] = model.weights[name]
    options = model.options | {f"{side}_layers": count}
    return dataclasses.replace(model, options=options, weights=weights)


def _with_symbols_of(model: PretrainedModel, data: Sequence[Path], path: Path) -> PretrainedModel:
    if model.subword_model is None:
        raise CheckpointError(
            f"{path} has no subword model, so it couldn't spell the words that the data lacks. "
            "Drop --data."
        )
    sides = [model.source_symbols, model.target_symbols]
    usage, symbols = survey(data, sides), {*sides[0], *sides[1]}
    old = Subwords(model.subword_model, model.target_subword_model)
    used = usage.symbols | set(_spelling(old, sorted(usage.symbols - symbols)))
    subwords = trim(old, used, symbols)
    directions = _directions(model.directions, usage.languages)
    codes = usage.languages.union(*(name.split("-") for name in directions))
    settings = model.settings | {"langs": [x for x in model.settings["langs"] if x in codes]}

    dropped = {*language_tokens(model.settings)} - {*language_tokens(settings)}
    dropped |= _pieces(old) - _pieces(subwords)
    dropped |= {symbol for symbol in symbols - used if re.fullmatch(r"madeupword\d+", symbol)}
    rows = {
        name: [row for row, symbol in enumerate(side) if symbol not in dropped]
        for name, side in zip(_SIDES, sides, strict=True)
    }
    kept: dict[str, Any] = {n: [getattr(model, n)[row] for row in rows[n]] for n in _SIDES}
    return dataclasses.replace(
        model,
        weights=map_tables(model.weights, lambda table, side: read_all(table)[rows[side]]),
        subword_model=subwords.model,
        target_subword_model=subwords.target_model,
        settings=settings,
        directions=directions,
        **kept,
    )


def _pieces(subwords: Subwords) -> set[str]:
    return {piece for side in subwords.sides for piece in side.pieces() if piece}


def _spelling(subwords: Subwords, added: Sequence[str]) -> Iterator[str]:
    """Of the pieces that the data has added, whose first vectors will come from these."""
    for side in subwords.sides if added else ():
        for pieces in side.verbatim().encode(added):
            yield from pieces


def _directions(trained: Sequence[str], languages: set[str]) -> list[str]:
    """Those among the languages. A model needs one, even if the data has only new ones."""
    shared = {name: sum(code in languages for code in name.split("-")) for name in trained}
    return [name for name in trained if shared[name] == 2] or [max(trained, key=shared.__getitem__)]
