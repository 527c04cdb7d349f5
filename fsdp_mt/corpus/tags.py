"""A corpus's tag is known by its spelling, so it goes wherever the vocabulary goes."""

from collections.abc import Sequence

from fsdp_mt.corpus.folder import CORPUS_NAME

_START, _END = "<tag:", ">"


def tag_symbol(corpus: str) -> str:
    return f"{_START}{corpus}{_END}"


def tags_among(symbols: Sequence[str]) -> dict[str, int]:
    """The id of each tag, by the name of its corpus."""
    found = (
        (symbol[len(_START) : -len(_END)], number)
        for number, symbol in enumerate(symbols)
        if symbol.startswith(_START) and symbol.endswith(_END)
    )
    return {name: number for name, number in found if CORPUS_NAME.fullmatch(name)}
