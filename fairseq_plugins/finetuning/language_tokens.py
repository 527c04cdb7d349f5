"""A run that finetunes keeps the model's language tokens and ids. What is new comes after them."""

import logging
from argparse import Namespace
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fairseq.data import Dictionary
from fairseq.dataclass.utils import merge_with_parent
from omegaconf import DictConfig, open_dict

from fairseq_plugins.checkpoints.contents import Checkpoint
from fairseq_plugins.checkpoints.differences import vocabulary_differences, vocabulary_of
from fairseq_plugins.checkpoints.stored_languages import TOKEN_SETTINGS
from fairseq_plugins.config.nodes import as_dict, flag
from fairseq_plugins.finetuning.base_model import BaseModel
from fairseq_plugins.tasks.task_options import FsdpTranslationConfig, pairs_in_data, to_stock_args
from fsdp_mt.corpus.folder import data_folders
from fsdp_mt.corpus.languages import new_languages
from fsdp_mt.errors import DataError

logger = logging.getLogger(__name__)


def changed_tokens(base: BaseModel, given: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Each setting that the run changes, its value and the model's. It may add a missing token."""
    is_marian = "hf_symbols" in base.task_state  # whose import has made those tokens unlikely
    for name in TOKEN_SETTINGS:
        now, then = given.get(name), base.settings[name]
        may_add = name == "encoder_langtok" or (name == "decoder_langtok" and not is_marian)
        if not _is_default(name, now) and now != then and (then or not may_add):
            yield name, now, then


def token_options(base: BaseModel, given: Mapping[str, Any]) -> dict[str, Any]:
    """The task's options that put tokens where the model had them, but for those that are given."""
    options = {name: base.settings[name] for name in TOKEN_SETTINGS}
    if _has_own_main_tokens(base.settings):
        options["langtoks"] = repr({"main": tuple(base.settings["langtoks"]["main"])})
    return {name: value for name, value in options.items() if _is_default(name, given.get(name))}


def take_languages(task: DictConfig, base: BaseModel) -> bool:
    """Complete the `task` node of a run whose data exists. Returns whether it adds symbols."""
    with open_dict(task):
        for name in ("lang_tok_style", "langtoks_specs"):  # these spell the vocabulary's tokens
            if _is_default(name, task.get(name)):
                task[name] = base.settings[name]
        given = as_dict(task)  # under plain Hydra, only what the recipe and the overrides have set
        for name in TOKEN_SETTINGS:
            now, then = given.get(name), base.settings[name]
            if (now or None) != (then or None):
                logger.warning("%s is %s, but the model has %s.", flag(name), now, then)

        args = to_stock_args(merge_with_parent(FsdpTranslationConfig(), task))
        folders = data_folders(args.data)
        pairs = args.lang_pairs or pairs_in_data(args)
        if not pairs:
            return False  # the task says so
        dictionary = folders[0] / f"dict.{pairs[0].split('-')[0]}.txt"
        dictionary = Path(args.fixed_dictionary or args.source_dict or dictionary)
        size, symbols = _checked_size(dictionary, base), base.task_state["source_symbols"]
        added = new_languages(languages_of(args, pairs), base.settings["langs"])
        task.extra_symbols = symbols[size:]
        task.langs, task.lang_dict = [*base.settings["langs"], *added], None
    return bool(added) or size > len(symbols)


def warn_of_moved_ids(checkpoint: Checkpoint, task: Any) -> None:
    """For a model of a stock task. Its rows load by shape, and a run may mean to reuse them."""
    if checkpoint.carries_vocabulary:
        return
    recorded = checkpoint.recorded_symbols
    shifts = list(vocabulary_differences(recorded, vocabulary_of(task)))
    then, now = checkpoint.language_settings.get("langs"), getattr(task, "langs", None)
    if not recorded and then and now and then != now:
        shifts.append(
            f"Its languages are {','.join(then)}, and this run's {','.join(now)}. Unless the "
            "dictionary lists their tokens, those now stand for other languages."
        )
    if shifts:
        logger.warning(
            "The checkpoint's ids may have moved. %s `fsdp-mt import` makes a model that keeps "
            "them.",
            shifts[-1],
        )


def _is_default(name: str, value: Any) -> bool:
    return value in (None, getattr(FsdpTranslationConfig, name))


def _has_own_main_tokens(settings: Mapping[str, Any]) -> bool:
    usual = (settings["encoder_langtok"], "tgt" if settings["decoder_langtok"] else None)
    return tuple((settings["langtoks"] or {}).get("main", usual)) != usual


def languages_of(args: Namespace, pairs: list[str]) -> list[str]:
    """Those that the options list, and then those of the directions. Some may come twice."""
    listed = args.langs or []
    if args.lang_dict:
        listed = Path(args.lang_dict).read_text(encoding="utf-8").split()
    extra = [name for names in (args.extra_lang_pairs or {}).values() for name in names.split(",")]
    return [*listed, *sorted({code for pair in (*pairs, *extra) for code in pair.split("-")})]


def _checked_size(dictionary: Path, base: BaseModel) -> int:
    """The number of the data's symbols. As far as the model's go too, they must agree."""
    ours, theirs = Dictionary.load(str(dictionary)).symbols, base.task_state["source_symbols"]
    for number, (here, there) in enumerate(zip(ours, theirs, strict=False)):
        if here != there:
            raise DataError(
                f"{dictionary} is not the vocabulary of {base.path}: id {number} is {here!r} in "
                f"the data and {there!r} in the model. Make the data with `fsdp-mt prepare "
                "--model MODEL`."
            )
    return len(ours)
