"""The options that say how a trained model must be fed. In decoding they are the checkpoint's."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fairseq_plugins.checkpoints.stored_config import stored_options
from fairseq_plugins.tasks.task_options import FsdpTranslationConfig, flag
from fsdp_mt.errors import OptionError

TOKEN_SETTINGS = (
    "encoder_langtok",
    "decoder_langtok",
    "lang_tok_style",
    "lang_tok_replacing_bos_eos",
    "keep_source_eos",
)
LANGUAGE_SETTINGS = ("lang_pairs", "langs", *TOKEN_SETTINGS, "langtoks", "langtoks_specs")

_DEFAULTS = {name: getattr(FsdpTranslationConfig, name) for name in TOKEN_SETTINGS} | {
    "langs": None,
    "langtoks_specs": ["main"],
}


def stored_settings(state: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the settings that a checkpoint has: all of them, if it is of `fsdp_translation`."""
    if settings := (state.get("task_state") or {}).get("language_settings"):
        return {"keep_source_eos": False} | settings
    options = stored_options(state, "task")
    if "decoder_langtok" not in options:  # not a multilingual task
        return {}
    settings = {name: options[name] for name in TOKEN_SETTINGS if name in options}
    for name in ("lang_pairs", "langs", "langtoks", "langtoks_specs"):
        if value := options.get(name):
            settings[name] = value.split(",") if isinstance(value, str) else value
    if "lang_pairs" in settings and not options.get("lang_dict"):
        languages = {language for pair in settings["lang_pairs"] for language in pair.split("-")}
        settings.setdefault("langs", sorted(languages))  # as the stock task orders them
    return settings


def adopt(args: argparse.Namespace, settings: Mapping[str, Any]) -> None:
    """Give `args` a checkpoint's settings, and refuse the flags that contradict them."""
    given = {name: (flag(name), getattr(args, name, usual)) for name, usual in _DEFAULTS.items()}
    if args.lang_dict and "langs" in settings:
        given["langs"] = ("--lang-dict", Path(args.lang_dict).read_text(encoding="utf-8").split())
        args.lang_dict = None
    problems = [
        _contradiction(option, value, settings[name])
        for name, (option, value) in given.items()
        if name in settings and value not in (_DEFAULTS[name], settings[name])
    ]
    main, trained = ((each.get("langtoks") or {}).get("main") for each in (vars(args), settings))
    if main and trained and list(main) != list(trained):
        problems.append(_contradiction("--langtoks", tuple(main), tuple(trained)))
    if settings.get("keep_source_eos") and "keep_source_eos" not in args:
        problems.append("This task can't end sources as the model needs. Use fsdp_translation.")
    if problems:
        raise OptionError("\n".join(problems))
    vars(args).update(settings, lang_pairs=args.lang_pairs or settings.get("lang_pairs"))


def _contradiction(option: str, given: Any, trained: Any) -> str:
    return (
        f"{option} is {given}, but the model was trained with {trained}. Leave the flag out: the "
        "checkpoint has the settings."
    )
