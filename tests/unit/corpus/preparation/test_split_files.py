"""Many directions of one file: encoded once, and stored once where they are the same."""

import errno
import os

from fsdp_mt.corpus.binary import Binarizer
from tests.support.commands import REPO
from tests.support.data_folders import contents, prepare, report

OPTIONS = (f"--spm={REPO}/tests/fixtures/data_format_1/spm.model", "--workers=1")


def write_table(folder):
    rows = [[f"{code} {n}" for code in ("en", "de", "fr", "it")] for n in range(100)]
    rows[3][0], rows[3][3] = "en Ω Ω", ""
    (folder / "train").write_text("\n".join(map("\t".join, [["en", "de", "fr", "it"], *rows])))


def test_each_sentence_is_encoded_once_and_counted_where_it_is_kept(tmp_path, monkeypatch):
    encode, encoded = Binarizer.encode, []
    monkeypatch.setattr(Binarizer, "encode", lambda b, x: encoded.extend(x) or encode(b, x))
    write_table(tmp_path)
    prepare(tmp_path, "--pairs=en-de,en-fr,de-fr,en-it,it-en", *OPTIONS)
    assert len(encoded) == len(set(encoded)) == 398  # en-it drops two rows
    assert report(tmp_path)["unknown_characters"]["en"]["commonest"]["Ω"] == 4  # not in en-it


def test_identical_files_are_hard_links_or_else_copies(tmp_path, monkeypatch):
    write_table(tmp_path)
    prepare(tmp_path, "--pairs=en-de,en-fr,fr-en,en-it", *OPTIONS)
    out, linked = tmp_path / "out", contents(tmp_path / "out")
    assert len({(out / name).stat().st_ino for name in linked}) == len(set(linked.values()))
    assert (out / "train.en-de.en.bin").samefile(out / "train.en-fr.en.bin")
    assert not (out / "train.en-de.en.bin").samefile(out / "train.en-it.en.bin")

    def no_link(*args):
        raise OSError(errno.EPERM, "no links here")

    monkeypatch.setattr(os, "link", no_link)
    prepare(tmp_path, "--pairs=en-de,en-fr,fr-en,en-it", "--overwrite", *OPTIONS)
    assert contents(out) == linked
    assert {(out / name).stat().st_nlink for name in linked} == {1}
