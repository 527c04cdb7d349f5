"""`translate` and `score` on files, in one process."""

import gzip
import json
import math
import re
from pathlib import Path
from unittest import mock

import pytest
import torch

from fairseq_plugins.inference.batch_decoder import BatchDecoder
from fairseq_plugins.translator import Translator
from fsdp_mt.bulk.outputs import FileOutput, open_output
from fsdp_mt.corpus.text import read_lines
from tests.support.translating import lively, printed, records, sentences

LINES = [*sentences(10), "", *sentences(6, seed=1)]


@pytest.fixture(scope="module")
def model(prepared, tmp_path_factory):
    return lively(prepared, tmp_path_factory.mktemp("lively"))


@pytest.fixture
def command(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.gz").write_bytes(gzip.compress("\n".join(LINES).encode()))
    return f"translate {model} --from en --to de --window 4 --max-length 6"


def searched():
    """Counts the lines that reach the search."""
    return mock.patch.object(BatchDecoder, "search", autospec=True, side_effect=BatchDecoder.search)


def stopped_at(call, command):
    """It stops after that write of the file, before its record is updated."""
    notes = [FileOutput._note] * (call - 1)

    def note(output, mark):
        if not notes:
            raise KeyboardInterrupt
        notes.pop()(output, mark)

    with mock.patch.object(FileOutput, "_note", note), pytest.raises(SystemExit, match="130"):
        printed(command)


@pytest.mark.parametrize("name", ["out", "out.gz", "out.xz", "out.bz2", "out.zst"])
def test_a_stopped_run_goes_on_to_the_same_bytes(name, command, capsys):
    command += " --sampling --json"
    printed(f"{command} --input in.gz --output whole.{name}")
    assert "17/17" in capsys.readouterr().err
    assert list(read_lines(Path(f"whole.{name}"))) == printed(command, LINES)

    command += f" --input in.gz --output {name}"
    stopped_at(3, command)
    stopped_at(3, command)
    with Path(name).open("ab") as file:
        file.write(b"half a li")
    with searched() as search:
        printed(command)
    assert min(part.key[0] for call in search.call_args_list for part in call.args[2]) == 8
    assert Path(name).read_bytes() == Path(f"whole.{name}").read_bytes()
    assert {path.name for path in Path().iterdir()} == {"in.gz", name, f"whole.{name}"}


def test_an_output_is_never_mixed_or_lost(command, model, prepared, tmp_path):
    def refusal(command):
        before = Path("out").read_bytes()
        with pytest.raises(SystemExit) as caught:
            printed(command)
        assert Path("out").read_bytes() == before
        return str(caught.value)

    usual = f"{command} --input in.gz --output out"
    stopped_at(3, usual)
    assert "begun with another --beam" in refusal(f"{usual} --beam 2")
    other = lively(prepared, tmp_path / "other", seed=2)
    assert "begun with another MODEL" in refusal(usual.replace(str(model), str(other)))
    assert "first 4 lines are not those" in refusal(f"{usual} --prefix d1")
    Path("changed").write_text("\n".join(LINES[::-1]))
    assert "first 4 lines are not those" in refusal(f"{usual} --input changed")
    assert "is also the input" in refusal(f"{usual} --input out --overwrite")
    assert "no file missing" in refusal(f"{usual} --input missing --overwrite")
    with pytest.raises(InterruptedError), open_output(Path("out"), {}, overwrite=True):  # noqa: PT012
        assert "Another job is writing" in refusal(usual)
        raise InterruptedError

    printed(usual)
    assert "exists, and is no unfinished output" in refusal(usual)
    printed(f"{usual} --input changed --overwrite")
    assert list(read_lines(Path("out"))) == printed(command, LINES[::-1])


def test_the_lines_before_a_bad_one_are_kept_and_the_mended_input_is_resumed(command):
    good = "\n".join(LINES).encode()
    Path("in").write_bytes(good.replace(b"\n\n", b"\n\xff\n"))
    with pytest.raises(SystemExit, match="Line 11 of in is not UTF-8"):
        printed(f"{command} --input in --output out.gz")
    expected = printed(command, LINES)
    assert list(read_lines(Path("out.gz"))) == expected[:10]
    Path("in").write_bytes(good)
    printed(f"{command} --input in --output out.gz")
    assert list(read_lines(Path("out.gz"))) == expected


def test_an_empty_input_gives_an_empty_output(command):
    printed(f"{command} --output out.gz")
    assert gzip.decompress(Path("out.gz").read_bytes()) == b""
    assert Path("out.gz").stat().st_size


def test_json_has_the_nbest_of_the_python_api(command, model):
    lines = ["e1 \u2028 e2", "", "e3"]
    found = records(f"{command} --nbest 3", lines)
    expected = Translator(model).search(lines, "en-de", nbest=3, max_length=6)
    assert [record["source"] for record in found] == lines
    assert found[1]["translations"] == [{"text": "", "score": 0, "cut": False}]
    for record, own in zip(found[::2], expected[::2], strict=True):
        assert record["translations"] == [
            {"text": each.text, "score": round(each.score, 6), "cut": each.cut} for each in own
        ]
        assert own[0].score >= own[1].score >= own[2].score


@pytest.mark.parametrize(
    "bad",
    [
        "e1",
        "[]",
        "{}",
        '{"source": 1}',
        '{"source": "e1", "terms": "d1"}',
        '{"source": "", "x": 1}',
    ],
)
def test_each_line_of_json_may_have_a_prefix_and_terms(bad, command):
    given = [{"source": "e1 e2", "prefix": "d5"}, {"source": "e3", "terms": ["d19"]}]
    flags = "--json-input --term f3 --max-length 20"
    with pytest.raises(SystemExit, match=r"Line 4 of the input .*must be an object like") as caught:
        printed(f"{command} {flags}", [*map(json.dumps, given), "", bad])
    first, second, empty = caught.value.lines
    assert first.startswith("d5")
    assert ("f3" in first, "f3" in second, "d19" in second, empty) == (True, True, True, "")


def test_a_paragraph_is_translated_sentence_by_sentence(command):
    parts = ["Dr. Smith has e1.", "Is it e2?", "Yes."]
    each = records(f"{command} --json", parts)
    (whole,) = records(f"{command} --json --split-sentences", ["  ".join(parts)])
    texts, scores = ([r["translations"][0][key] for r in each] for key in ("text", "score"))
    assert whole["translations"][0]["text"] == " ".join(filter(None, texts))
    assert min(scores) < whole["translations"][0]["score"] < max(scores)
    with pytest.raises(SystemExit, match="has terms, but is translated in 3 parts"):
        printed(f"{command} --split-sentences --term d1", [" ".join(parts)])


def test_running_out_of_memory_halves_the_batch_for_good(command, caplog):
    command += " --window 9 --sampling"
    expected, sizes, search = printed(command, LINES), [], BatchDecoder.search

    def in_little_memory(decoder, options, batch, longest):
        sizes.append(len(batch))
        if len(batch) > most:
            raise torch.OutOfMemoryError
        return search(decoder, options, batch, longest)

    with mock.patch.object(BatchDecoder, "search", in_little_memory):
        most = 3
        assert printed(command, LINES) == expected
        assert [size for size in sizes if size > 3] == [9, 5]
        assert "Out of memory" in caplog.text
        most = 0
        with pytest.raises(SystemExit, match="too little memory for line 1 alone"):
            printed(command, LINES[:1])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--shard-weights", "needs several ranks"),
        ("--device gpu", "can be cpu, cuda or cuda:N"),
        ("--device cuda:99", "ask for 100"),
        ("--overwrite", "needs --output"),
        ("--output nowhere/out", "no folder nowhere"),
        ("--output .", "no regular file"),
    ],
)
def test_flags_that_cant_work_are_refused(flags, message, command):
    with pytest.raises(SystemExit, match=message):
        printed(f"{command} {flags}")


def test_a_sampled_nul_doesnt_make_the_output_unreadable(model):
    assert Translator(model)._backend.subwords.decode(["e", "<0x00>", "d"]) == "e d"


@pytest.mark.parametrize("name", ["kept.tsv", "kept.parquet", "kept.csv.gz"])
def test_scores_arent_written_under_another_formats_name(name, command, model, corpus):
    with pytest.raises(SystemExit, match="writes JSON Lines"):
        printed(f"score {model} {corpus}/valid --pairs en-de --output {name}")


def test_a_threshold_keeps_a_corpus_that_prepare_reads(command, model, corpus, capsys, caplog):
    rows = zip(*(read_lines(corpus / f"valid.{code}") for code in ("en", "de", "fr")), strict=True)
    rows = [*rows, ("e1", "d1" * 40, "f1")]
    Path("in.tsv").write_text("".join("\t".join(row) + "\n" for row in [("en", "de", "fr"), *rows]))
    score = f"score {model} in.tsv --pairs en-de,en-fr --window 5"
    found = records(score)
    assert [(r["en"], r["de"]) for r in found[:14]] == [row[:2] for row in rows]
    expected = Translator(model).score(*zip(*(row[::2] for row in rows), strict=True), "en-fr")
    assert [r["score"] for r in found[14:]] == pytest.approx(expected, abs=1e-5)
    assert found[13]["score"] is None
    assert "1 of 4 pairs are too long" in caplog.text
    summary = capsys.readouterr().err.removesuffix(".\n")

    least = sorted(r["score"] or -math.inf for r in found)[10]
    kept = f"{score} --min-score {least} --output kept.jsonl.gz"
    stopped_at(4, kept)
    printed(kept)
    assert f"{summary}. Kept 18." in capsys.readouterr().err
    good = [r for r in found if (r["score"] or -math.inf) >= least]
    assert list(map(json.loads, read_lines(Path("kept.jsonl.gz")))) == good
    splits = f"--train kept.jsonl.gz --valid {corpus}/test --spm {model.parent}/spm.model"
    (model.parent / "spm.model").write_bytes(Translator(model)._backend.subwords.model)
    report = "\n".join(printed(f"prepare --pairs en-de,en-fr {splits} --workers 1 --out data"))
    assert sum(map(int, re.findall(r"train \S+ +(\d+) pairs", report))) == 18
