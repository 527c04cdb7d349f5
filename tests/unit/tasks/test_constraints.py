"""`fairseq-interactive --constraints`."""

import math
import random
import re

import pytest
from fairseq.sequence_generator import EnsembleModel

from fsdp_mt.corpus.subwords import Subwords
from fsdp_mt.errors import OptionError
from tests.support.decoding import PREFIXED, REPLACING, generate, interactive, texts, untrained


@pytest.fixture(scope="module")
def paths(data, tmp_path_factory):
    return {
        tokens: untrained(data, tmp_path_factory.mktemp("constrained"), tokens)
        for tokens in (PREFIXED, REPLACING)
    }


def cases(seed, count=6):
    """Sources of unequal lengths, each with up to three phrases. No word is in two of them."""
    rng = random.Random(seed)
    for number in range(count):
        words = iter(rng.sample([f"d{word}" for word in range(20)], 6))
        phrases = [[next(words) for _ in range(rng.randint(1, 2))] for _ in range(number % 4)]
        yield " ".join(["e3"] * rng.randint(1, 9)), list(map(" ".join, phrases))


@pytest.mark.parametrize("beam", [1, 4])
@pytest.mark.parametrize("kind", ["ordered", "unordered"])
@pytest.mark.parametrize("tokens", [PREFIXED, REPLACING])
def test_each_translation_of_a_batch_holds_its_own(tokens, kind, beam, paths, data):
    lines = list(cases(beam))
    text = "".join("\t".join([source, *phrases]) + "\n" for source, phrases in lines)
    options = f"--constraints {kind} --beam {beam} --batch-size 4 --buffer-size 6"
    found = interactive(data, paths[tokens], options, text)
    for (_, phrases), translation in zip(lines, texts(found), strict=True):
        rest = f" {translation} "
        for phrase in phrases:
            assert f" {phrase} " in rest
            if kind == "ordered":
                rest = " " + rest.split(f" {phrase} ", 1)[1]


def test_without_phrases_it_is_a_plain_search_with_its_scores(paths, data):
    text = "e1 e2\ne4 e5 e6\n"
    plain, found = (
        interactive(data, paths[PREFIXED], f"--beam 1 {more}", text)
        for more in ("", "--constraints")
    )
    assert (found["H"], found["P"]) == (plain["H"], plain["P"])


def test_what_cannot_be_held_is_refused_or_warned_of(paths, data, caplog):
    path = paths[PREFIXED]
    assert texts(interactive(data, path, "--constraints --max-len-b 3", "e1\td1 d2\n")) == ["d1 d2"]
    with pytest.raises(OptionError, match="need 3 tokens, but a translation may have only 2"):
        interactive(data, path, "--constraints --max-len-b 2", "e1\td1 d2\n")
    with pytest.raises(OptionError, match="can't be combined with --sampling"):
        interactive(data, path, "--constraints --sampling --beam 1", "e1\td1\n")
    with pytest.raises(OptionError, match="No translation holds"):
        interactive(data, path, "--constraints --no-repeat-ngram-size 1", "e1\td1 d1\n")
    with pytest.raises(OptionError, match="binarized data has none"):
        generate(data, path, "--constraints")
    interactive(data, path, "--constraints", "e1\tHund\n")
    assert "asks for <unk>" in caplog.text


@pytest.mark.parametrize("tokens", [PREFIXED, REPLACING])
def test_phrases_that_fill_the_translation_are_held_and_aligned(tokens, paths, data):
    rng = random.Random(0)
    lines = [[" ".join(rng.choices(["d0", "d1", "d2"], k=3)) for _ in range(3)] for _ in range(12)]
    text = "".join("\t".join([f"e{n}", *phrases]) + "\n" for n, phrases in enumerate(lines))
    options = f"--max-len-b {9 + (tokens == PREFIXED)} --batch-size 12 --buffer-size 12"
    found = interactive(data, paths[tokens], f"--constraints --print-alignment {options}", text)
    assert texts(found) == list(map(" ".join, lines))
    assert all(texts(found, "A"))


def test_all_that_hold_their_phrases_may_end_before_the_limit(paths, data, monkeypatch):
    word, eos = 4 + 40 + 3, 2  # f3

    def ending_early(model, *args):
        lprobs, attention = forward(model, *args)
        has_phrase = args[0].eq(word).any(dim=1)
        lprobs[has_phrase] -= 50
        lprobs[has_phrase, eos] = 0
        lprobs[:, word] = -1 if args[0].size(1) == 2 else -math.inf  # its only chance
        return lprobs, attention

    forward = EnsembleModel.forward_decoder
    monkeypatch.setattr(EnsembleModel, "forward_decoder", ending_early)
    found = interactive(data, paths[PREFIXED], "--constraints --max-len-b 5", "e1\tf3\n")
    assert texts(found) == ["f3"]


def test_a_phrase_that_is_no_subword_is_spelt(prepared, tmp_path):
    options = "--constraints --max-len-b 30"
    found = interactive(
        prepared, untrained(prepared, tmp_path), options, "e\t\u2581Hund\tzu Hause\n"
    )
    text = Subwords.load(prepared / "spm.model").decode(texts(found)[0].split())
    assert re.search("Hund.* zu Hause", text)
