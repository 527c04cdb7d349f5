"""The options that say how a trained model must be fed, as its checkpoint has them."""

from collections.abc import Mapping
from typing import Any

from fairseq.data.multilingual.multilingual_utils import get_lang_tok

TOKEN_SETTINGS = (
    "encoder_langtok",
    "decoder_langtok",
    "lang_tok_style",
    "lang_tok_replacing_bos_eos",
    "keep_source_eos",
)
LANGUAGE_SETTINGS = ("lang_pairs", "langs", *TOKEN_SETTINGS, "langtoks", "langtoks_specs")


def language_tokens(settings: Mapping[str, Any]) -> list[str]:
    """Those of every kind of data, in the order in which fairseq adds them to a dictionary."""
    style, specs = settings["lang_tok_style"], settings["langtoks_specs"]
    return [get_lang_tok(code, style, spec) for spec in specs for code in settings["langs"]]


def stored_settings(task_state: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """All of them for `fsdp_translation`, or else those among the task's stored `options`."""
    if settings := task_state.get("language_settings"):
        return {"keep_source_eos": False} | settings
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
