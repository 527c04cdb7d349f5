"""Decides which of a file's labels, like EN-us, deu or French, stands for a wanted language."""

import functools
import re
from collections.abc import Iterable, Sequence

import babel
from babel.core import get_global

from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.errors import OptionError

_TAG = re.compile(r"[a-z]{2,3}(_([a-z]{2}|[a-z]{4}|\d{3}))*")  # language, script and region
_ANY_REGION = "xx"  # as in mBART's en_XX


class AmbiguousLabels(Exception):
    """Several labels fit a language equally well. The message continues a sentence about them."""


def find_pair(labels: Sequence[str], pair: Pair, wanted: Sequence[Pair]) -> tuple[int, int] | None:
    """The positions of the source's label and the target's, if there are both.

    Where the `wanted` directions have several varieties of a language, a label serves the closest.

    CLDR takes sh for sr, but corpora have both. So text that has the very codes of another of the
    `wanted` directions is not this one's too, unless the two differ only in script or region.
    """
    source, target = (_closest(labels, order, wanted) for order in (pair, pair.reversed()))
    if not (source and target):
        return None
    for language, found in zip(pair, (source, target), strict=True):
        if len(found) > 1:
            names = " and ".join(labels[index] for index in found)
            raise AmbiguousLabels(
                f"has {names}, which both fit {language}. Keep one, or name its region in --pairs, "
                "like en_US."
            )
    named = Pair(labels[source[0]], labels[target[0]])
    is_alias = [code.split("_")[0] for code in named] != [code.split("_")[0] for code in pair]
    if is_alias and (named in wanted or named.reversed() in wanted):
        return None
    return source[0], target[0]


def fits(label: str, language: str) -> bool:
    return _closeness(label, language) > 0


def is_language(label: str) -> bool:
    """Whether the label is the code or the English name of any language in Unicode's CLDR."""
    return _subtags(label)[0] in _english_names().values()


def language_and_script(code: str) -> tuple[str, str | None]:
    """Like ("th", "thai") for th, THA, th_XX or Thai. Without a script, it is CLDR's usual one."""
    first, *rest = re.split("[_-]", code.strip().lower())
    language, *implied = _subtags(first)
    usual = get_global("likely_subtags").get(language, "").lower().split("_")
    return language, next((tag for tag in (*rest, *implied, *usual) if tag in _scripts()), None)


def new_languages(codes: Iterable[str], known: Sequence[str]) -> list[str]:
    """Those that a model lacks. Another name of one that it has, de for deu_Latn, is refused."""
    new = [code for code in dict.fromkeys(codes) if code not in known]
    problems = [
        f"The model calls {code} {' or '.join(names)}. Use that code in the pairs."
        for code in new
        if (names := [name for name in known if _closeness(name, code) > 2])
    ]
    if problems:
        remedy = "To add a variety as a new language, give it a region of its own, like de_CH."
        raise OptionError("\n".join([*problems, remedy]))
    return new


def _closest(labels: Sequence[str], pair: Pair, wanted: Sequence[Pair]) -> list[int]:
    """The source's best labels. One that fits the target as well, like en in en_US-en_GB, isn't."""
    language, other = pair
    scores = [_closeness(label, language) for label in labels]
    scores = [
        0 if score and _is_contested(label, pair, wanted) else score
        for label, score in zip(labels, scores, strict=True)
    ]
    if other != language:
        rivals = (_closeness(label, other) for label in labels)
        scores = [own * (own > rival) for own, rival in zip(scores, rivals, strict=True)]
    best = max(scores, default=0)
    return [index for index, score in enumerate(scores) if score == best > 0]


def _is_contested(label: str, pair: Pair, wanted: Sequence[Pair]) -> bool:
    """Whether another wanted variety has a better claim to the label than the pair's source.

    An equal claim counts only if both would get the same sentence pairs, as en-pt_BR and en-pt_PT
    would from text in pt.
    """
    own = _likeness(label, pair.source)
    for rival, partner in _claims(label, tuple(wanted)):
        if rival != pair.source and _subtags(rival) != _subtags(pair.source):
            claim = _likeness(label, rival)
            if claim > own or (claim == own and partner == pair.target):
                return True
    return False


@functools.lru_cache(1024)
def _claims(label: str, wanted: tuple[Pair, ...]) -> list[Pair]:
    """The directions, either way, whose source fits. Thousands of directions ask for the same."""
    return [way for each in wanted for way in (each, each.reversed()) if fits(label, way.source)]


def _likeness(label: str, language: str) -> tuple[int, int]:
    """Higher for more scripts and regions in common, and then for fewer that only one has."""
    has, needs = set(_subtags(label)[1:]), set(_subtags(language)[1:])
    return len(_with_script(label) & _with_script(language)), -len(has ^ needs)


@functools.lru_cache(4096)
def _closeness(label: str, language: str) -> int:
    """For de_CH: 5 for itself, 4 for DEU-ch, 3 for de_Latn_CH, 2 for de, and 1 for de_Latn.

    Another region, or a script that is not the region's usual one, gets 0.
    """
    if label.strip() == language:
        return 5
    (found, *found_rest), (wanted, *wanted_rest) = _subtags(label), _subtags(language)
    if found != wanted and found != _own_name(wanted):
        return 0
    has, needs = set(found_rest), set(wanted_rest)
    if has >= needs or has < needs:
        return 4 if has == needs else 3 if has > needs else 2
    has, needs = _with_script(label), _with_script(language)
    return 1 if has >= needs or has < needs else 0


def _with_script(label: str) -> set[str]:
    """Its script and region. A region alone implies its usual script, as TW does Hant."""
    language, *rest = _subtags(label)
    if len(rest) != 1 or rest[0] in _scripts():
        return set(rest)
    likely = get_global("likely_subtags")
    usual = likely.get(f"{language}_{rest[0].upper()}") or likely.get(language, "")
    return {*rest, *_scripts().intersection(usual.lower().split("_"))}


def _subtags(label: str) -> list[str]:
    """The language's shortest code, then its script and region. Other text stays in one piece."""
    text = label.strip().lower()
    tag = text.replace("-", "_")
    if not _TAG.fullmatch(tag):
        return [_english_names().get(text, text)]
    code, *rest = tag.split("_")
    rest = [subtag for subtag in rest if subtag != _ANY_REGION]
    return [*get_global("language_aliases").get(code, code).lower().split("_"), *rest]


@functools.cache
def _english_names() -> dict[str, str]:
    names = babel.Locale("en").languages.items()
    return {name.lower(): code for code, name in names if "_" not in code}


@functools.cache
def _scripts() -> frozenset[str]:
    return frozenset(str(code).lower() for code in babel.Locale("en").scripts)


@functools.cache
def _own_name(code: str) -> str | None:
    try:
        return (babel.Locale(code).language_name or code).lower()
    except babel.UnknownLocaleError:
        return None
