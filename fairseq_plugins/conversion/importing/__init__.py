"""Turns a model of transformers or of stock fairseq into a checkpoint of ours."""

import importlib.util
from pathlib import Path

from fairseq_plugins.conversion.importing.comparison import compare
from fairseq_plugins.conversion.importing.fairseq_files import Companions
from fairseq_plugins.conversion.importing.fairseq_import import read_stock
from fairseq_plugins.conversion.importing.model_folder import (
    as_checkpoint,
    build,
    with_language_tokens,
    write_folder,
)
from fsdp_mt.corpus.draft import drafted
from fsdp_mt.corpus.pairs import Pair, parse_pairs
from fsdp_mt.errors import CheckpointError, OptionError
from fsdp_mt.interop.foreign_files import ADAPTER_CONFIG, HUB_NAME, why_not_importable
from fsdp_mt.interop.pretrained_model import Original, PretrainedModel

_MOST_NAMED = 8


def import_model(source: str, out: Path, given: Companions, trust: bool = False) -> list[str]:
    """Write the new folder `out`, whole or not at all. Returns what there is to say about it."""
    original = None
    notes: list[str] = []
    if _is_of_transformers(source):
        original = _open(source, given)
        pretrained = original.published()
    else:
        pretrained, notes = read_stock(Path(source), given, trust)

    checkpoint = as_checkpoint(pretrained)
    task, model = build(checkpoint, source)
    if original:
        notes.append(compare(original, task, model))
    with drafted(out, overwrite=False) as (draft, _):
        write_folder(with_language_tokens(checkpoint), draft)
    sizes = {each.data_ptr(): each.numel() for each in model.parameters()}  # tied ones once
    return [*notes, *_summary(pretrained, sum(sizes.values()))]


def _open(source: str, given: Companions) -> Original:
    if given.dictionaries or given.subword_model:
        raise OptionError(f"{source} has its own tokenizer. Drop --dict and --spm.")
    if not importlib.util.find_spec("transformers"):
        raise OptionError("This source needs transformers. Run `pip install transformers`.")
    from fsdp_mt.interop.hf.hf_files import load_config
    from fsdp_mt.interop.hf.hf_reader import HfModel
    from fsdp_mt.interop.marian.marian_layout import MODEL_TYPE
    from fsdp_mt.interop.marian.marian_reader import MarianModel

    config = load_config(source)
    if config.model_type == MODEL_TYPE:
        return MarianModel(source, config.to_dict(), _directions(given.languages))
    if given.languages:
        raise OptionError(f"{source} has its own tokenizer, with its languages. Drop --langs.")
    return HfModel(source, config)


def _directions(text: str | None) -> list[Pair]:
    """Pairs, or as for a bilingual model of fairseq, SOURCE,TARGET."""
    if text and "-" not in text and text.count(",") == 1:
        text = text.replace(",", "-")
    return parse_pairs(text) if text else []


def _is_of_transformers(source: str) -> bool:
    path = Path(source)
    if path.exists() or source.endswith(".pt"):
        has_config = any((path / name).is_file() for name in ("config.json", ADAPTER_CONFIG))
        if has_config and (reason := why_not_importable(path)):
            raise CheckpointError(reason)
        return has_config
    if (name := HUB_NAME.fullmatch(source)) and not Path(name[1]).exists():
        return True
    raise CheckpointError(
        f"There is no {source}. Name a fairseq checkpoint, a folder of transformers, or a model on "
        "the hub, like facebook/m2m100_418M."
    )


def _summary(pretrained: PretrainedModel, parameters: int) -> list[str]:
    options, codes = pretrained.options, pretrained.settings["langs"]
    more = len(codes) - _MOST_NAMED
    unused = sum(symbol.startswith("madeupword") for symbol in pretrained.target_symbols)
    directions = pretrained.directions
    return [
        f"{parameters:,} parameters, in {options['encoder_layers']}+{options['decoder_layers']} "
        f"layers of width {options['encoder_embed_dim']}.",
        f"{len(pretrained.target_symbols):,} symbols, of which {unused} are padding.",
        f"Languages: {', '.join(codes[:_MOST_NAMED])}"
        + (f" and {more} more, in langs.txt." if more > 0 else "."),
        *([f"Directions: {', '.join(directions)}."] if 0 < len(directions) <= _MOST_NAMED else []),
    ]
