"""A resumed run on the stream keeps its ids. New languages and tags come after them."""

import itertools
from argparse import Namespace

from omegaconf import DictConfig

from fairseq_plugins.checkpoints.stored_languages import language_tokens
from fairseq_plugins.config.modes import fsdp_options
from fairseq_plugins.config.nodes import set_option
from fairseq_plugins.config.settings import CheckpointSettings
from fairseq_plugins.finetuning.base_model import resumed_base
from fairseq_plugins.finetuning.language_tokens import languages_of
from fsdp_mt.corpus.languages import new_languages
from fsdp_mt.corpus.tags import tag_symbol, tags_among

_MASK = "<mask>"  # which fairseq adds after mBART's language tokens


def keep_ids(cfg: DictConfig, args: Namespace) -> None:
    """Have the `task` node list the checkpoint's languages and tags first, if it would not.

    Any other difference is left for the resume to refuse.

    Args:
        args: the task's options, with `lang_pairs` set.
    """
    saving = CheckpointSettings.read(cfg.checkpoint)
    if args.loader != "stream" or saving.finetune_from_model:  # which keeps all ids by itself
        return
    base = resumed_base(saving, fsdp_options(cfg).trust_checkpoint)
    spelling = ("lang_tok_style", "langtoks_specs")
    if base is None or any(vars(args)[name] != base.settings[name] for name in spelling):
        return
    symbols, known = base.task_state["source_symbols"], base.settings["langs"]
    langs = list(dict.fromkeys(languages_of(args, args.lang_pairs)))
    given = args.extra_symbols or []

    def ending(codes: list[str]) -> list[str]:
        """What the task adds to a dictionary for these languages."""
        tokens = language_tokens(base.settings | {"langs": codes})
        mask = [_MASK] * (args.lang_tok_style == "mbart")
        return [*given, *tokens, *mask, *map(tag_symbol, args.tagged_corpora or ())]

    usual = list(dict.fromkeys(ending(langs)))
    if langs == known and symbols[-len(usual) :] == usual:
        return
    langs = [*known, *new_languages(langs, known)]
    marks = {*ending(known), *map(tag_symbol, tags_among(symbols))}
    # The task skips those that the dictionary has, so that need not be read here.
    kept = list(itertools.takewhile(marks.__contains__, reversed(symbols)))[::-1]
    new = dict.fromkeys(itertools.filterfalse(set(symbols).__contains__, ending(langs)))
    for name, value in {"extra_symbols": [*kept, *new], "langs": langs, "lang_dict": None}.items():
        set_option(cfg.task, name, value)
