"""Gives a task that decodes the language settings of its checkpoint."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fairseq_plugins.checkpoints.stored_languages import TOKEN_SETTINGS
from fairseq_plugins.config.nodes import flag
from fairseq_plugins.tasks.task_options import FsdpTranslationConfig
from fsdp_mt.errors import OptionError

_DEFAULTS = {name: getattr(FsdpTranslationConfig, name) for name in TOKEN_SETTINGS} | {
    "langs": None,
    "langtoks_specs": ["main"],
}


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
