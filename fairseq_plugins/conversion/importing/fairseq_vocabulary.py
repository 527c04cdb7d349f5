"""Works out what each row of a stock checkpoint's embedding stands for, as its task did."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fairseq.data import Dictionary
from fairseq.data.multilingual.multilingual_utils import augment_dictionary

from fairseq_plugins.checkpoints.contents import Checkpoint
from fairseq_plugins.conversion.importing import fairseq_files
from fairseq_plugins.conversion.importing.fairseq_files import Companions
from fsdp_mt.corpus.subwords import Subwords
from fsdp_mt.errors import CheckpointError, OptionError
from fsdp_mt.interop.foreign_files import lfs_pointer
from fsdp_mt.interop.pretrained_model import name_rows

logger = logging.getLogger(__name__)

_MOST_PADDING = 8  # rows after the last symbol: M2M-100 has 8, and NLLB 3
_TOKENS = {
    "multilingual": re.compile(r"__([a-z]{2,3}(?:_\w+)?)__"),  # but no pieces like ______
    "mbart": re.compile(r"\[([a-z]{2}_[A-Z]{2})\]"),
}
_MBART_TASKS = ("multilingual_denoising", "translation_from_pretrained_bart")
_MBART_25 = {
    "encoder_langtok": "src",
    "decoder_langtok": True,
    "lang_tok_style": "mbart",
    "lang_tok_replacing_bos_eos": True,
    "keep_source_eos": True,
}

_Options = dict[str, Any]


def read_vocabulary(
    checkpoint: Checkpoint, given: Companions, rows: tuple[int, int]
) -> tuple[_Options, list[str]]:
    """The fields of `PretrainedModel` but for the network, and a line on each file read."""
    path, own, settings = checkpoint.path, checkpoint.task_state, checkpoint.language_settings
    directions = settings.pop("lang_pairs", [])
    if checkpoint.carries_vocabulary:
        if given.dictionaries or given.languages:
            raise OptionError(f"{path} carries its vocabulary. Drop --dict and --langs.")
        fields = {key: own[key] for key in ("source_symbols", "target_symbols", "subword_model")}
        fields |= {key: own.get(key) for key in ("target_subword_model", "hf_symbols")}
        if given.subword_model:
            fields["subword_model"] = _subwords(given.subword_model, own["source_symbols"])
        fields |= {"settings": settings, "hf_tokenizer": own.get("hf_tokenizer")}
        return fields | {"directions": own.get("directions", directions)}, []

    task = checkpoint.options("task")
    folders = fairseq_files.places(path, task)
    settings = settings or _settings_of_other_task(task, path)
    codes = [task.get("source_lang"), task.get("target_lang")]
    pair = list(map(str, codes)) if all(codes) else []
    directions = ["-".join(pair)] if pair else directions
    if is_bilingual := "decoder_langtok" not in settings:
        pair = pair or fairseq_files.find_direction(folders)
        settings["langs"] = _two_languages(pair, given)
        directions = ["-".join(settings["langs"])]
    pair = pair or (directions[0].split("-") if directions else [])
    is_tied = bool(checkpoint.options("model").get("share_all_embeddings"))
    paths = given.dictionaries or fairseq_files.find_dictionaries(
        task, pair, folders, may_differ=not (is_tied or task.get("fixed_dictionary"))
    )
    dictionaries = [fairseq_files.load_dictionary_leniently(each) for each in (paths[0], paths[-1])]
    if not is_bilingual:
        settings["langs"] = _languages(task, settings, given, dictionaries[1], folders)
    known = set(settings["langs"])
    sides = [
        _symbols(*each, settings, task)
        for each in zip(dictionaries, (paths[0], paths[-1]), rows, strict=True)
    ]
    if spare := max(side.count(None) for side in sides):
        logger.warning(
            "The dictionary and the languages leave %d of the model's rows over. They are kept as "
            "padding, of which M2M-100 has 8 and NLLB 3. If a file is incomplete instead, the "
            "model will translate wrongly.",
            spare,
        )
    if any(len(each) > count for each, count in zip(dictionaries, rows, strict=True)):
        logger.warning(
            "The model has no row for <mask>, so that is left out. If the dictionary or the "
            "languages have an entry too many instead, such as a heading, the model will "
            "translate wrongly."
        )
    source, target = map(name_rows, sides)
    spm = given.subword_model or fairseq_files.find_subword_model(folders)
    notes = [f"Dictionary: {' and '.join(dict.fromkeys(map(str, paths)))}"]
    notes.append(f"Subword model: {spm or 'none, so text must be tokenized. --spm names one'}")
    return {
        "source_symbols": source,
        "target_symbols": source if target == source else target,
        "subword_model": spm and _subwords(spm, source),
        "settings": settings,
        "directions": [
            name for name in directions if name.count("-") == 1 and known >= {*name.split("-")}
        ],
    }, notes


def _settings_of_other_task(task: _Options, path: Path) -> _Options:
    name = task.get("task") or task.get("_name") or "translation"
    if name == "translation":
        return {}
    if name in _MBART_TASKS and task.get("add_lang_token", True) and not task.get("prepend_bos"):
        return _MBART_25 | ({"langs": task["langs"].split(",")} if task.get("langs") else {})
    raise CheckpointError(
        f"{path} was trained with the task {name}, in a way that fsdp_translation can't feed it. "
        "Models of translation, translation_multi_simple_epoch and mBART's tasks can be imported."
    )


def _two_languages(own: list[str], given: Companions) -> list[str]:
    languages = (
        fairseq_files.read_languages(given.languages, sort=False) if given.languages else own
    )
    if len(languages) != 2:
        raise OptionError("The model is bilingual. Give --langs as SOURCE,TARGET.")
    if own and languages != own:
        logger.warning("--langs is not the model's own direction, which is %s.", ",".join(own))
    return languages


def _languages(
    task: _Options,
    settings: _Options,
    given: Companions,
    dictionary: Dictionary,
    folders: Sequence[Path],
) -> list[str]:
    stored = settings.get("langs")
    if not stored and (listing := fairseq_files.find_named(task.get("lang_dict"), folders)):
        stored = fairseq_files.read_languages(listing)
    pattern = _TOKENS[settings.get("lang_tok_style", "multilingual")]
    matches = filter(None, map(pattern.fullmatch, dictionary.symbols))
    listed = [match[1] for match in matches]
    languages = fairseq_files.read_languages(given.languages) if given.languages else stored or []
    if stored and languages != stored and not {*languages} <= {*listed}:
        logger.warning("--langs is not the checkpoint's own list, which is %s.", ",".join(stored))
    if not (languages or listed):
        raise CheckpointError(
            "The checkpoint doesn't list its languages. Give --langs, in the order of their tokens."
        )
    return list(dict.fromkeys([*listed, *languages]))


def _symbols(
    dictionary: Dictionary, path: Path, rows: int, settings: _Options, task: _Options
) -> list[str | None]:
    """Of each row, or None for one that is left over. Adds the task's tokens to `dictionary`."""
    size = len(dictionary)
    if "decoder_langtok" in settings:
        style = settings.get("lang_tok_style", "multilingual")
        specs = settings.get("langtoks_specs", ["main"])
        augment_dictionary(dictionary, settings["langs"], style, specs, task.get("extra_data"))
    symbols: list[str | None] = list(dictionary.symbols)
    if len(symbols) == rows + 1 and symbols[-1] == "<mask>":  # BART's model drops that row
        symbols.pop()
    if not 0 <= rows - len(symbols) <= _MOST_PADDING:
        raise CheckpointError(
            f"The model has {rows:,} rows, but {path} makes {size:,} symbols, and its task adds "
            f"{len(symbols) - size}. Name the model's own files with --dict and --langs."
        )
    return symbols + [None] * (rows - len(symbols))


def _subwords(path: Path, symbols: Sequence[str]) -> bytes:
    """A dictionary is counted from the pieces of one model, and so is mostly of them."""
    if pointer := lfs_pointer(path):
        raise CheckpointError(pointer)
    subwords = Subwords.load(path)
    pieces = set(filter(None, subwords.pieces()))
    words = {s for s in symbols if not re.match(r"__\w+__|\[\w+\]|<\w+>$|madeupword", s)}
    if len(pieces & words) <= 0.9 * min(len(pieces), len(words)):
        raise CheckpointError(
            f"{path} is not this model's subword model: only {len(pieces & words):,} of its "
            f"{len(pieces):,} pieces are in the dictionary. Name the right one with --spm."
        )
    return subwords.model
