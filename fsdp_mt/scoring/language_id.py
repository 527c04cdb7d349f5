"""How much of a text is in another language than it should be, by py3langid."""

import functools
from collections.abc import Sequence

from py3langid.langid import MODEL_FILE, LanguageIdentifier

from fsdp_mt.corpus.languages import language_and_script

_NO_LANGUAGE = "zxx"  # the identifier's label for numbers, markup and the like

# The labels that are right for a language, where CLDR's aliases don't give them all.
_LABELS = {
    "zh": {"zh", "wuu", "yue"},  # it takes one sentence of Mandarin news in twenty for Wu
    "no": {"no", "nn"},
    "nb": {"no"},
    "ff": {"fuv"},
    "pbt": {"ps"},
    "quy": {"qu"},
}
# The scripts that it knows for a language, beside the one that CLDR calls usual.
_FURTHER_SCRIPTS = {
    "crh": {"latn"},
    "ko": {"hang"},
    "sr": {"latn"},
    "uz": {"cyrl"},
    **{code: {"hani", "hans", "hant"} for code in ("zh", "yue", "wuu")},
}


def wrong_language(lines: Sequence[str], language: str) -> float | None:
    """The fraction of the lines, or None if the identifier doesn't know the language.

    A line that is in no language, such as an empty one or a number, is not in a wrong one.
    """
    if not (right := _labels_of(language)):
        return None
    found = (_label(line) for line in lines if any(map(str.isalpha, line)))
    return sum(label not in right and label != _NO_LANGUAGE for label in found) / len(lines)


@functools.lru_cache(1 << 18)  # the directions of a multi-way set share their references
def _label(line: str) -> str:
    return _identifier().classify(line)[0]


@functools.cache
def _labels_of(language: str) -> set[str]:
    code, script = language_and_script(language)
    if script != language_and_script(code)[1] and script not in _FURTHER_SCRIPTS.get(code, ()):
        return set()  # such as Hindi in Latin letters
    known = (label for label in _identifier().labels if label != _NO_LANGUAGE)
    return _LABELS.get(code) or {label for label in known if language_and_script(label)[0] == code}


@functools.cache
def _identifier() -> LanguageIdentifier:
    return LanguageIdentifier.from_model_file(MODEL_FILE)
