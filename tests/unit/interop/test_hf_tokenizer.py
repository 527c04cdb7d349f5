"""The tokenizer of an export for transformers, against sentencepiece itself."""

import io

import pytest
import sentencepiece

from fsdp_mt.corpus import demo_corpus
from fsdp_mt.corpus.subwords import Subwords
from fsdp_mt.interop.framing import EOS, SPECIALS, Framing
from fsdp_mt.interop.hf.hf_tokenizer import Pieces, build_tokenizer

LANGUAGES = ["__zh_Hans__", "__pt_BR__"]
ODD_LINES = [
    "",
    "  two  spaces,\ta tab, and a no-break\xa0space \r\n",
    "\U0001f99c \u0915\u094d\u0937 e\u0301 \ufb01",  # unknown, combining, and a ligature
    "<0x41> _ madeupword",
]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phrases")
    demo_corpus.write_corpus(folder, {"train": 200})
    return [line for path in sorted(folder.iterdir()) for line in path.read_text().splitlines()]


def train(text, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text), model_writer=model, vocab_size=700, minloglevel=2, **options
    )
    return Subwords(model.getvalue())


@pytest.mark.parametrize("kind", ["ours", "unigram", "bpe"])
def test_ids_and_text_are_those_of_sentencepiece(kind, text):
    subwords = (
        Subwords.train(text, 900)
        if kind == "ours"
        else train(text, model_type=kind, split_digits=True)
    )
    symbols = [*SPECIALS, *filter(None, reversed(subwords.pieces())), "madeupword0000", *LANGUAGES]
    ids = {symbol: number for number, symbol in enumerate(symbols)}
    framing = Framing(LANGUAGES[:1], [EOS], [EOS])
    tokenizer = build_tokenizer(symbols, Pieces(subwords), LANGUAGES, framing)
    lines = [*text, *ODD_LINES]
    for line, pieces in zip(lines, subwords.encode(lines), strict=True):
        wanted = [*(ids.get(piece, 3) for piece in pieces), ids[EOS]]
        assert tokenizer.encode(line).ids == [ids["__zh_Hans__"], *wanted], line
        assert tokenizer.encode(line, "__pt_BR__").ids == [ids["__pt_BR__"], *wanted]
        extra = [ids["__pt_BR__"], ids["madeupword0000"]]
        output = [symbols[number] for number in wanted]  # with <unk>, as a model would give it
        assert tokenizer.decode([*extra, *wanted]) == subwords.decode(output), line


def test_a_model_without_subwords_has_words():
    tokenizer = build_tokenizer([*SPECIALS, "a", "b,"], None, [], Framing([], [EOS], [EOS]))
    assert tokenizer.encode(" b,  a c").ids == [5, 4, 3, 2]
    assert tokenizer.decode([5, 4, 2]) == "b, a"


def test_other_kinds_of_subwords_are_refused(text):
    assert "of the type char" in next(Pieces(train(text, model_type="char")).obstacles())
