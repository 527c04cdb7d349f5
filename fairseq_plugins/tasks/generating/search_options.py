"""The options of fairseq's search that have no effect beside others, or can't work with them."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fairseq.dataclass.configs import GenerationConfig

DEFAULTS: dict[str, Any] = {
    field.name: field.default for field in dataclasses.fields(GenerationConfig)
}

_Spelling = Callable[[str], str]  # of an option's name, as the user has given it

_NEEDS = {
    "diverse_beam_strength": "diverse_beam_groups",
    "lm_path": "lm_weight",
    "lm_weight": "lm_path",
    "retain_dropout_modules": "retain_dropout",
}
_OF_A_SEARCH = (
    *("nbest", "max_len_a", "max_len_b", "min_len", "match_source_len", "unnormalized", "lenpen"),
    *("unkpen", "prefix_size", "no_repeat_ngram_size", "sampling", "sampling_topk", "temperature"),
    *("sampling_topp", "diverse_beam_groups", "diversity_rate", "lm_path"),
)
_OVERRULES = {
    "score_reference": _OF_A_SEARCH,
    "match_source_len": ("max_len_a", "max_len_b"),
    "sampling_topp": ("sampling_topk",),
    "unnormalized": ("lenpen",),
}
_OF_OTHER_MODELS = (
    *(name for name in DEFAULTS if name.startswith("iter_decode")),
    *("print_step", "retain_iter_history", "decoding_format", "no_early_stop"),
)


def _given(search: Mapping[str, Any]) -> list[str]:
    return [name for name, usual in DEFAULTS.items() if search.get(name, usual) != usual]


def search_warnings(search: Mapping[str, Any], spell: _Spelling) -> Iterator[str]:
    given, values = _given(search), DEFAULTS | dict(search)
    for name in given:
        stronger = [other for other in given if name in _OVERRULES.get(other, ())]
        if stronger:
            yield f"{spell(name)} has no effect with {spell(stronger[0])}."
        elif name in _NEEDS and _NEEDS[name] not in given:
            yield f"{spell(name)} has no effect without {spell(_NEEDS[name])}."
        elif name in _OF_OTHER_MODELS:
            yield f"{spell(name)} has no effect on this task's search."
        elif name in ("sampling_topk", "sampling_topp") and values[name] == 0:
            yield f"{spell(name)} has no effect at 0."
    if values["nbest"] > values["beam"] and "score_reference" not in given:
        yield f"{spell('nbest')} can't give more than {spell('beam')}, which is {values['beam']}."


def search_problems(search: Mapping[str, Any], spell: _Spelling) -> Iterator[str]:
    """fairseq ignores the first, and notices the others only when it decodes."""
    values = DEFAULTS | dict(search)
    if values["eos_token"]:
        yield f"{spell('eos_token')} can't change where this task's translations end. Drop it."
    if (groups := values["diverse_beam_groups"]) > 0 and values["beam"] % groups:
        yield (
            f"{spell('beam')} is {values['beam']}, which is no multiple of "
            f"{spell('diverse_beam_groups')} {groups}."
        )
    is_fixed = "max_len_b" in search and not (values["max_len_a"] or values["match_source_len"])
    if is_fixed and values["min_len"] > values["max_len_b"]:
        yield (
            f"{spell('min_len')} is {values['min_len']}, which is above "
            f"{spell('max_len_b')} {values['max_len_b']}."
        )
