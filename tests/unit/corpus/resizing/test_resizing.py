"""Trimming and extending sentencepiece models of both kinds, on random text."""

import itertools
import random

import pytest

from fsdp_mt.corpus.resizing.piece_learning import learn_pieces
from fsdp_mt.corpus.resizing.trimming import trim
from fsdp_mt.corpus.subwords import Subwords
from fsdp_mt.errors import OptionError
from tests.support.published import subword_model

KINDS = ["unigram", "bpe"]
LATIN, GREEK = "abcdefgh", "αβγδεζηθ"


def language(letters, seed, count=400):
    rng = random.Random(seed)
    words = ["".join(rng.choices(letters, k=rng.randint(2, 9))) for _ in range(80)]
    return [" ".join(rng.choices(words, k=6)) + f" {rng.randrange(99)}." for _ in range(count)]


def trained(kind, lines):
    return Subwords(subword_model(kind, lines, 600))


def used_by(subwords, lines):
    return set(itertools.chain(*subwords.encode(lines)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("is_counted", [False, True])
def test_trimming_keeps_the_datas_pieces_and_spells_other_text(kind, seed, is_counted):
    """A counted dictionary has only the pieces that its text ended up with, and all characters."""
    data, other = language(LATIN, seed), language(LATIN, seed + 10)
    subwords = trained(kind, data + other)
    pieces = set(filter(None, subwords.pieces()))
    symbols = used_by(subwords, data + other) | {x for x in pieces if len(x) == 1 or not is_counted}
    small = trim(subwords, used_by(subwords, data), symbols)
    assert small.encode(data) == subwords.encode(data)
    assert len(small.pieces()) < 0.8 * len(subwords.pieces())
    unseen = [*other, *language(LATIN, 99)]
    assert used_by(small, unseen) <= symbols
    assert list(map(small.decode, small.encode(unseen))) == unseen


@pytest.mark.parametrize("kind", KINDS)
def test_a_piece_stays_if_it_is_the_only_way_to_spell_a_character(kind):
    data = language(LATIN, 0)
    subwords = trained(kind, data + ["qu quqa"] * 50)
    symbols = set(filter(None, subwords.pieces())) - {"q"}
    assert used_by(subwords, ["quqa"]) <= symbols
    assert used_by(trim(subwords, used_by(subwords, data), symbols), ["quqa"]) <= symbols


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("letters", [GREEK, LATIN])
def test_new_pieces_shorten_the_new_text_and_leave_the_old(kind, letters):
    old, new = language(LATIN, 0), language(letters, 1)
    if letters == GREEK:
        new = [f"{line} hagged" for line in new]  # a frequent quotation in the old script
    base = trained(kind, old)
    characters = set(letters) - set(LATIN)
    spelling = base.with_pieces(sorted(characters))
    learnt = learn_pieces(spelling, new, 150, characters, old)
    extended = spelling.with_pieces(learnt)

    def tokens(subwords):
        return sum(map(len, subwords.encode(new)))

    assert 50 < len(learnt) <= 150
    assert tokens(extended) < 0.7 * tokens(spelling)
    assert extended.encode(old) == base.encode(old)
    assert list(map(extended.decode, extended.encode(new))) == new
    assert all(piece.removeprefix("\u2581").isalpha() for piece in learnt)
    assert letters == LATIN or all(characters & set(piece) for piece in learnt)
    assert learn_pieces(spelling, new, 150, characters, old) == learnt


def test_a_model_of_characters_learns_none():
    lines = language(LATIN, 0)
    with pytest.raises(OptionError, match="unigram or a BPE model"):
        learn_pieces(trained("char", lines), lines, 10, set(), [])
