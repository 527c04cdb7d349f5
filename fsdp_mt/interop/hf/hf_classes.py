"""Which tokenizer class of transformers an export gets.

A class that has a `src_lang` frames any texts with that language's token, and so can't take the
token as a text, as the other classes do. A script fits only one of the two kinds. That is why a
model gets a class with `src_lang` only if it came with one, or if the user asks for it.
"""

from collections.abc import Iterator

from transformers.models.m2m_100 import tokenization_m2m_100
from transformers.models.mbart import tokenization_mbart
from transformers.models.mbart50 import tokenization_mbart50

from fsdp_mt.interop.framing import EOS
from fsdp_mt.interop.hf.hf_tokenizer import Pieces
from fsdp_mt.interop.trained_model import TrainedModel

GENERAL = "PreTrainedTokenizerFast"
# The general class splits only into pieces that have ids, and BPE reaches a piece only through its
# parts. So a dictionary that lacks pieces takes this class, which runs sentencepiece itself.
MARIAN = "MarianTokenizer"
# It runs sentencepiece too, but numbers a fixed list of languages after the other symbols.
M2M = "M2M100Tokenizer"
M2M_LISTS: dict[str, list[str]] = tokenization_m2m_100.FAIRSEQ_LANGUAGE_CODES
MBART_50 = "MBart50Tokenizer"
MBART_50_CODES: list[str] = tokenization_mbart50.FAIRSEQ_LANGUAGE_CODES

_FIRST, _LAST = [["{source}"], [EOS]], [[], [EOS, "{source}"]]
# The classes that spell a language as its bare code. None of them has byte pieces. Each has one
# kind of pieces, one framing, and languages that it always adds.
BARE = {
    "NllbTokenizer": ("bpe", _FIRST, []),
    "MBartTokenizer": ("unigram", _LAST, tokenization_mbart.FAIRSEQ_LANGUAGE_CODES),
    MBART_50: ("unigram", _FIRST, MBART_50_CODES),
}


def imported_class(model: TrainedModel) -> str:
    return (model.task_state.get("hf_tokenizer") or "").removesuffix("Fast")


def choose_class(model: TrainedModel, pieces: Pieces | None, with_src_lang: bool) -> str:
    if not pieces:
        return GENERAL
    own = imported_class(model)
    if own in _with_the_same_ids(model, pieces):
        return own
    if with_src_lang and (name := src_lang_class(model, pieces)):
        return name
    return GENERAL if pieces.are_among(model.source_symbols) else MARIAN


def src_lang_class(model: TrainedModel, pieces: Pieces | None) -> str | None:
    """The best for a model that came without one. M2M-100's may have to move its languages."""
    if not pieces:
        return None
    # The bare classes have rules of their own for spaces, which are those of a normalizing model.
    spec = pieces.normalizer
    is_usual = spec.precompiled_charsmap and spec.add_dummy_prefix and spec.remove_extra_whitespaces
    are_free = model.language_tokens.keys().isdisjoint(model.source_symbols)
    for name in _with_the_same_ids(model, pieces):
        if name == M2M or (is_usual and are_free):
            return name
    is_listed = model.language_tokens.keys() <= {*M2M_LISTS["m2m100"]}
    return M2M if is_listed and _framing(model) == _FIRST else None


def m2m_list(model: TrainedModel) -> str | None:
    """The name of the fixed list whose tokens end the vocabulary, but for unused rows."""
    used = [each for each in model.source_symbols if not each.startswith("madeupword")]
    for name, codes in M2M_LISTS.items():
        tokens = [f"__{code}__" for code in codes]
        if used[-len(codes) :] == tokens and {*model.language_tokens.values()} <= {*tokens}:
            return name
    return None


def _with_the_same_ids(model: TrainedModel, pieces: Pieces) -> Iterator[str]:
    """The classes with a `src_lang` that can hold the vocabulary as it is."""
    if _framing(model) == _FIRST and m2m_list(model):
        yield M2M
    if not pieces.bytes and pieces.are_among(model.source_symbols):
        for name, (kind, framing, codes) in BARE.items():
            has_codes = model.language_tokens.keys() >= {*codes}
            if has_codes and (kind, framing) == (pieces.kind, _framing(model)):
                yield name


def _framing(model: TrainedModel) -> list[list[str]]:
    """That of the source, whichever way its token is spelt."""
    return [[each.strip("_[]") for each in part] for part in model.framing[:2]]
