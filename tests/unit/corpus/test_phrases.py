"""The demo's corpus."""

import re

from fsdp_mt.corpus import demo_corpus
from fsdp_mt.corpus.text import read_lines


def test_the_demos_phrases_are_distinct_translated_and_varied(tmp_path):
    demo_corpus.write_corpus(tmp_path, {"train": 900, "test": 100})
    text = {
        language: [
            line
            for split in ("train", "test")
            for line in read_lines(tmp_path / f"{split}.{language}")
        ]
        for language in ("en", *demo_corpus.TARGETS)
    }
    assert len(set(text["en"])) == 1000
    for language in demo_corpus.TARGETS:
        assert all(a != b for a, b in zip(text["en"], text[language], strict=True))
    assert not any(re.search("[a-z]", line) for line in text["ru"] + text["ja"])
    assert sum(bool(re.match(r"\d{3} [a-z]", line)) for line in text["en"]) > 20
