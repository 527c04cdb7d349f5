"""The check and the survey of a folder with very many files."""

import os
import shutil

import numpy as np

from fsdp_mt.corpus import binary, integrity
from fsdp_mt.corpus.integrity import FolderCheck
from fsdp_mt.corpus.resizing.usage import survey


def write_folder(folder, place):
    """Ten directions from x, whose files `place` makes from the first."""
    (folder / "dict.x.txt").write_text("a 1\nb 1\n")
    writer = binary.DatasetWriter(folder / "first", np.dtype("<u2"))
    writer.add(binary.Binarized(np.tile(np.array([4, 2], "<u2"), 500), np.full(500, 2), {}))
    writer.finish()
    for code in "abcdefghij":
        shutil.copy(folder / "dict.x.txt", folder / f"dict.{code}.txt")
        for end in (f"{side}.{suffix}" for side in ("x", code) for suffix in ("bin", "idx")):
            place(folder / f"first.{end[-3:]}", folder / f"train.x-{code}.{end}")


def calls_of(owner, name, monkeypatch):
    function, calls = getattr(owner, name), []
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or function(*args))
    return calls


def test_links_and_equal_dictionaries_are_read_once(tmp_path, monkeypatch):
    write_folder(tmp_path, os.link)
    parsed = calls_of(binary, "_parse_dictionary", monkeypatch)
    read = calls_of(binary.DatasetReader, "read", monkeypatch)
    assert not list(FolderCheck(tmp_path, whole=True).problems())
    assert (len(parsed), len(read)) == (1, 1)

    (tmp_path / "dict.j.txt").write_text("")
    (fault,) = FolderCheck(tmp_path).problems()
    assert "train.x-j.j.bin has the id 4" in fault.cause


def test_the_survey_for_shrinking_reads_them_once_too(tmp_path, monkeypatch):
    write_folder(tmp_path, os.link)
    vocabulary = binary.read_dictionary(tmp_path / "dict.x.txt")
    parsed = calls_of(binary, "_parse_dictionary", monkeypatch)
    read = calls_of(binary.DatasetReader, "read", monkeypatch)
    assert survey([tmp_path], [vocabulary]) == ({"a", "</s>"}, set("xabcdefghij"))
    assert (len(parsed), len(read)) == (1, 1)


def test_the_sample_is_bounded_but_every_length_is_checked(tmp_path, monkeypatch):
    write_folder(tmp_path, shutil.copy)
    monkeypatch.setattr(integrity, "_SAMPLED_FILES", 2)
    monkeypatch.setattr(integrity, "_GLANCED_FILES", 3)
    read = calls_of(binary.DatasetReader, "read", monkeypatch)
    (tmp_path / "train.x-j.j.bin").write_bytes(b"cut")
    assert len(list(FolderCheck(tmp_path).problems())) == 1
    assert [stop - start for _, start, stop in read] == [500, 500, 64, 64, 64]
    read.clear()
    assert len(list(FolderCheck(tmp_path, whole=True).problems())) == 1
    assert [stop - start for _, start, stop in read] == [500] * 19
