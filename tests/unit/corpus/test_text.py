"""Bytes to lines: encodings, line endings, compression and streams."""

import bz2
import gzip
import io
import lzma
import os
import random

import pytest

from fsdp_mt.corpus.text import LONGEST_LINE, decode_lines, read_lines
from fsdp_mt.errors import DataError
from tests.support.corpus_files import sentence

LINES = ["Grüße,\u00a0Welt", "", "one\u2028line\x85still", "日本語"]
TEXT = "\n".join(LINES) + "\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain", TEXT.encode()),
        ("no_final_newline", TEXT.rstrip("\n").encode()),
        ("bom", TEXT.encode("utf-8-sig")),
        ("utf16", TEXT.replace("\n", "\r\n").encode("utf-16")),
        ("crlf", TEXT.replace("\n", "\r\n").encode()),
        ("cr", TEXT.replace("\n", "\r").encode()),
        ("text.gz", gzip.compress(TEXT.encode())),
        ("text.xz", lzma.compress(TEXT.encode())),
        ("text.bz2", bz2.compress(TEXT.encode())),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_as_people_save_them_give_the_same_lines(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert list(read_lines(tmp_path / name)) == LINES


def test_a_lone_carriage_return_does_not_end_a_line(tmp_path):
    (tmp_path / "text").write_bytes(b"a\rb\nc\n")
    assert list(read_lines(tmp_path / "text")) == ["a b", "c"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("latin1", "ok\nGrüße\n".encode("latin-1"), "Line 2 of .*latin1 is not UTF-8"),
        ("cut.gz", gzip.compress(TEXT.encode())[:-10], "Can't read .*cut.gz"),
        ("fake.gz", TEXT.encode(), "Can't read .*fake.gz: Not a gzipped file"),
    ],
    ids=["latin1", "cut", "fake"],
)
def test_what_is_not_text_is_named(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        list(read_lines(tmp_path / name))


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_lines_do_not_depend_on_how_the_bytes_arrive(ending, encoding):
    class Trickle(io.BytesIO):
        def read1(self, size):
            return self.read(rng.randint(1, 7))

    rng = random.Random(0)
    lines = [*(sentence(rng) for _ in range(50)), ""]
    content = "".join(line + ending for line in lines).encode(encoding)
    assert list(decode_lines(Trickle(content), "input")) == lines


def test_a_line_is_given_before_the_next_is_typed():
    source, keyboard = os.pipe()
    os.set_blocking(source, False)  # so that reading too far fails instead of hanging
    with open(source, "rb") as stream, io.FileIO(keyboard, "w") as typed:
        lines = decode_lines(stream, "input")
        for line in ("a", "", "b"):
            typed.write(f"{line}\n".encode())
            assert next(lines) == line


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("encoding", "damage"),
    [
        ("utf-8", b"\xfc"),
        ("utf-8", b"\0"),
        ("utf-16-le", b"\0\xd8"),
        ("utf-16-be", b"\xdc\0"),
        ("utf-32-le", b"\xff\xff\xff\xff"),
    ],
)
def test_bad_bytes_far_into_a_file_are_named_by_their_line(encoding, damage, ending):
    before = "\ufeff" + f"a replaced \ufffd is text{ending}" * 5000
    content = before.encode(encoding) + damage + f"x{ending}y{ending}".encode(encoding)
    with pytest.raises(DataError, match="Line 5,001 of input is not UTF-8"):
        list(decode_lines(io.BytesIO(content), "input"))


def test_a_file_that_ends_within_a_character_is_refused():
    with pytest.raises(DataError, match="Line 3 of input is not UTF-8"):
        list(decode_lines(io.BytesIO("a\nb\nc".encode("utf-16")[:-1]), "input"))


@pytest.mark.parametrize("ending", [b"", b"\n"])
def test_the_longest_line_is_read_whole(ending):
    lines = decode_lines(io.BytesIO(b"a" * LONGEST_LINE + ending), "input")
    assert list(map(len, lines)) == [LONGEST_LINE]
