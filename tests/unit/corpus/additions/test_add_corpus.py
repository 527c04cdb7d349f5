"""`prepare --corpus` and `--add`."""

import errno
import json
import os
import shutil

import pytest
from fairseq import tasks
from fairseq.options import get_training_parser, parse_args_and_arch

from fsdp_mt.corpus.folder import binarized_pairs, corpus_folders, prepared_pairs
from fsdp_mt.corpus.integrity import FolderCheck
from fsdp_mt.corpus.pairs import Pair, parse_pairs
from fsdp_mt.errors import DataError
from fsdp_mt.scoring.evaluation import evaluate
from fsdp_mt.scoring.references import find_references, read_sides
from fsdp_mt.stream.stream_sources import find_sources
from fsdp_mt_cli.main import main
from tests.support.commands import REPO
from tests.support.data_folders import add, binarized, contents, numbered, prepare, report, write

BOTH = parse_pairs("en-de,de-en")


def version(folder):
    return json.loads((folder / "prepared.json").read_text())["format_version"]


def sources(out, split="train"):
    return [source.name for source in find_sources([out], split, BOTH)]


def faults(out):
    return [fault.cause for fault in FolderCheck(out, whole=True).problems()]


def test_a_corpus_is_a_data_folder_that_serves_only_its_directions(out):
    before = contents(out)
    assert corpus_folders(out) == {"main": (out, None)}
    add(out, "--corpus=web --pairs=en-de,de-en", train=numbered("web"))
    add(out, "--corpus=bt --pairs=de-en", train=[*numbered("bt"), ["a  cat sat", "neu", ""]])

    bt = out / "corpora/bt"
    assert list(corpus_folders(out)) == ["main", "bt", "web"]
    assert sources(out) == ["main:en-de", "main:de-en", "bt:de-en", "web:en-de", "web:de-en"]
    assert sources(out, "valid") == ["main:en-de", "main:de-en"]
    assert sources(bt) == ["bt:de-en"]
    assert binarized(bt, "train", "en", "de-en") == ["en bt 0", "en bt 1", "en bt 2"]
    assert (bt / "spm.model").samefile(out / "spm.model")
    assert (bt / "dict.de.txt").samefile(out / "dict.en.txt")
    assert (version(out), version(bt), faults(out), faults(bt)) == (2, 1, [], [])
    changed = before.items() - contents(out).items()
    assert [str(name) for name, _ in changed] == ["prepared.json"]


def test_the_first_corpus_may_have_any_name(out, tmp_path):
    write(tmp_path, train_en=["a", "b"], train_de=["c", "d"])
    prepare(tmp_path, "--corpus=law", "--overwrite", f"--spm={out}/spm.model")
    assert (corpus_folders(out), version(out)) == ({"law": (out, {BOTH[0]})}, 1)
    add(out, "--pairs=en-de", train=numbered("x"))
    assert sources(out) == ["law:en-de", "main:en-de"]


def test_a_new_language_gets_a_dictionary_and_pairs_held_out(out, capsys):
    add(out, "--pairs=en-fr", train=numbered("Ω", 100))
    assert "Added to the corpus main of" in capsys.readouterr().out
    assert len(binarized(out, "valid", "fr", "en-fr")) == 2
    assert len(binarized(out, "train", "fr", "en-fr")) == 98
    assert prepared_pairs(out) == [*BOTH, Pair("en", "fr")]
    assert (version(out), faults(out)) == (1, [])
    merged = report(out.parent)
    assert list(merged["splits"]["train"]) == ["en-de", "de-en", "en-fr"]
    assert merged["additions"][0]["unknown_characters"]["fr"]["commonest"]["Ω"] == 100


def test_fairseq_reads_an_added_direction_and_a_corpus_by_itself(out):
    add(out, "--pairs=en-fr", train=numbered("x", 5))
    add(out, "--corpus=bt --pairs=fr-en", train=numbered("bt", 7))
    for folder, pair, size in [(out, "en-fr", 4), (out / "corpora/bt", "fr-en", 6)]:
        flags = f"--task translation_multi_simple_epoch --arch transformer --lang-pairs {pair}"
        flags += " --max-source-positions 99 --max-target-positions 99"
        args = parse_args_and_arch(get_training_parser(), [str(folder), *flags.split()])
        manager = tasks.setup_task(args).data_manager
        for split, wanted in {"train": size, "valid": 1}.items():
            ((_, dataset),) = manager.load_split_datasets(split, training=True)[0]
            assert len(dataset) == wanted


def test_only_a_direction_without_a_validation_set_holds_pairs_out(out):
    add(out, "--corpus=a --pairs=en-fr", train=numbered("x", 100))
    add(out, "--corpus=b --pairs=en-fr,fr-en", train=numbered("x", 100))
    assert binarized_pairs(out / "corpora/b", "valid") == {Pair("fr", "en")}
    english, french = read_sides(find_references(out / "corpora/a", "valid")[Pair("en", "fr")])
    assert binarized(out / "corpora/b", "valid", "fr", "fr-en") == french
    assert binarized(out / "corpora/b", "valid", "en", "fr-en") == english
    add(out, "--pairs=en-fr", train=numbered("y"))  # fairseq's loader sees no other corpus
    assert Pair("en", "fr") in binarized_pairs(out, "valid")
    assert not faults(out)


def test_it_is_filtered_against_every_corpus_unless_that_is_off(out):
    rows = numbered("x", 6)
    add(out, "--corpus=a --pairs=de-fr", valid=rows[:1], test=rows[1:2])
    add(out, "--corpus=b --pairs=en-de", train=rows, test=rows[2:3])
    add(out, "--corpus=c --pairs=en-de --keep=in_valid_or_test", train=rows)
    assert binarized(out / "corpora/b", "train", "en") == ["en x 3", "en x 4", "en x 5"]
    assert len(binarized(out / "corpora/c", "train", "en")) == 6
    with pytest.raises(SystemExit, match="Dropped: 3 in_valid_or_test"):
        add(out, "--corpus=d --pairs=en-de", train=rows[:3])


def test_a_validation_set_does_not_make_a_corpus_train_in_reverse(out):
    add(out, "--corpus=bt --pairs=de-en", train=numbered("bt"))
    add(out, "--corpus=bt --pairs=en-de", valid=numbered("dev"))
    assert "bt:en-de" not in sources(out)
    assert binarized_pairs(out / "corpora/bt", "train") == {Pair("de", "en")}
    assert (version(out / "corpora/bt"), faults(out)) == (2, [])


def test_overwrite_replaces_just_what_is_given(out):
    old, valid = binarized(out, "train", "de"), binarized(out, "valid", "de")
    with pytest.raises(SystemExit, match=r"main of .* has train data for de-en already"):
        add(out, "--pairs=de-en", train=numbered("x"))
    add(out, "--pairs=en-de --overwrite", train=numbered("x", 1))
    assert binarized(out, "train", "de") == ["de x 0"]
    assert binarized(out, "train", "de", "de-en") == old  # it had shared the files
    assert binarized(out, "valid", "de") == valid
    add(out, "--pairs=en-de,de-en --overwrite", train=numbered("y", 1))
    assert binarized(out, "train", "de") == binarized(out, "train", "de", "de-en") == ["de y 0"]
    assert not faults(out)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--vocab-size=8000", "Leave out --vocab-size"),
        ("--spm=x --temperature=5", "Leave out --spm and --temperature"),
        ("--model=x --sample-size=9", "Leave out --model and --sample-size"),
        ("--out={out}/raw", "has no prepared.json, and --add needs"),
        ("--out={out}/corpora/bt", "give --add --corpus bt"),
        ("--corpus=mine", "corpora/mine is not a corpus of"),
        ("--corpus=new --pairs=en-it", "no en-it corpus"),
        ("--corpus=a-b", "2"),
    ],
)
def test_a_refusal_changes_nothing(options, message, out):
    add(out, "--corpus=bt --pairs=de-en", train=numbered("bt"))
    (out / "corpora/mine").mkdir()
    write(out / "corpora/mine", notes_txt=["mine"])
    before = contents(out), sorted(out.rglob("*"))
    with pytest.raises(SystemExit, match=message):
        add(out, f"--pairs=en-fr {options.format(out=out)}", train=numbered("x"))
    assert (contents(out), sorted(out.rglob("*"))) == before


def test_it_needs_symbolic_links_but_no_hard_links(out, monkeypatch):
    def refuse(*args):
        raise OSError(errno.EPERM, "not here")

    monkeypatch.setattr(os, "link", refuse)
    add(out, "--corpus=bt --pairs=de-en", train=numbered("bt"))
    assert "bt:de-en" in sources(out)
    monkeypatch.setattr(type(out), "symlink_to", refuse)
    with pytest.raises(SystemExit, match="--add needs symbolic links"):
        add(out, "--corpus=web --pairs=de-en", train=numbered("web"))


def test_doctor_and_overwrite_know_the_corpora(out, tmp_path, capsys):
    add(out, "--corpus=bt --pairs=de-fr", train=numbered("bt"))
    (out / "corpora/bt/train.de-fr.fr.bin").write_bytes(b"")
    (out / "corpora/bt/dict.fr.txt").unlink()
    with pytest.raises(SystemExit, match="Found 2 problems"):
        main(["doctor", f"--data={out}"])
    assert "corpora/bt/train.de-fr.fr.bin has 0 bytes" in capsys.readouterr().out

    write(tmp_path, train_en=["a", "b"], train_de=["c", "d"])
    write(out / "corpora/bt", notes=["mine"])
    with pytest.raises(SystemExit, match=r"would remove .*bt/notes"):
        prepare(tmp_path, "--overwrite")
    (out / "corpora/bt/notes").unlink()
    prepare(tmp_path, "--overwrite", f"--spm={out}/spm.model")
    assert not (out / "corpora").exists()


def test_evaluate_scores_the_directions_that_have_the_split(out):
    class Copier:
        pairs = BOTH

        def direction(self, pair, tag):
            pass

        def translate(self, lines, pair, **options):
            return lines

    add(out, "--pairs=en-fr", train=numbered("x"), test=numbered("test"))
    assert list(evaluate(Copier(), out, "test", 1)) == ["en-fr", "mean"]
    assert list(evaluate(Copier(), out, "valid", 1)) == ["en-de", "de-en", "en-fr", "mean"]
    (out / "raw/valid.en-fr.fr").unlink()
    with pytest.raises(DataError, match="has no references"):
        evaluate(Copier(), out, "valid", 1)


def test_a_folder_of_format_2_opens_and_a_lost_corpus_is_named(tmp_path):
    """It is that of format 1, with `prepare --add --corpus bt --pairs de-en --train bt.tsv`."""
    out = shutil.copytree(REPO / "tests/fixtures/data_format_2", tmp_path / "out")
    assert (sources(out), faults(out)) == (["main:en-de", "main:de-en", "bt:de-en"], [])
    assert binarized(out / "corpora/bt", "train", "en", "de-en") == ["the cat sat", "a dog"]
    shutil.rmtree(out / "corpora")
    with pytest.raises(DataError, match="has the corpus bt"):
        corpus_folders(out)
