"""An export for CTranslate2 as a MODEL, against the checkpoint that it was made from."""

import json
import shutil

import pytest

from fairseq_plugins.translator import Translator
from fsdp_mt.errors import DataError
from tests.support.commands import run
from tests.support.decoding import PREFIXED, REPLACING
from tests.support.translating import lively, printed, records, sentences

LINES = [*sentences(12), ""]
EN_DE = "--from en --to de"


def exported(data, folder, options):
    checkpoint = lively(data, folder, options)
    printed(f"export {checkpoint} --format ctranslate2 --out {folder}/ct2")
    return checkpoint, folder / "ct2"


@pytest.fixture(scope="module")
def models(prepared, tmp_path_factory):
    return exported(prepared, tmp_path_factory.mktemp("ct2"), PREFIXED)


@pytest.mark.parametrize("options", [PREFIXED, REPLACING, "--encoder-langtok tgt"])
def test_it_translates_and_scores_as_its_checkpoint_does(options, data, tmp_path):
    ours, theirs = map(Translator, exported(data, tmp_path, options))
    assert (theirs.languages, theirs.pairs) == (ours.languages, ours.pairs)
    cuts = set()
    for search in (
        {},
        {"min_length": 3, "max_length": 5},
        {"prefixes": ["d1 d2", *[""] * 12], "max_length": 9},
    ):
        expected, found = (
            [own[0] for own in t.search(LINES, "en-fr", 1, **search)] for t in (ours, theirs)
        )
        assert [(each.text, each.cut) for each in found] == [(e.text, e.cut) for e in expected]
        assert [e.score for e in found] == pytest.approx([e.score for e in expected], abs=1e-4)
        cuts |= {each.cut for each in found[:-1]}
    assert cuts == {True, False}
    with pytest.raises(DataError, match="with 'x9', which the model lacks"):
        theirs.translate(["e1"], "en-de", prefixes=["x9"])
    scores = [each.score(LINES, LINES[::-1], "en-de") for each in (ours, theirs)]
    assert scores[1] == pytest.approx(scores[0], abs=1e-4)


def test_beams_samples_and_workers(models):
    command = f"translate {models[1]} {EN_DE} --batch-tokens 64"
    found = records(f"{command} --nbest 3", LINES)
    assert [len(record["translations"]) for record in found] == [3] * 12 + [1]
    best = [record["translations"][0]["text"] for record in found]
    assert printed(f"{command} --ranks 2", LINES) == best
    greedy = printed(f"{command} --beam 1", LINES)
    assert printed(f"{command} --sampling --top-k 1", LINES) == greedy
    assert printed(f"{command} --sampling", LINES) != greedy
    with pytest.raises(SystemExit, match="greater than the vocabulary"):
        printed(f"{command} --sampling --top-k 100000", LINES)


def test_no_command_imports_torch_or_fairseq(models, corpus, tmp_path):
    commands = [
        f"translate {models[1]} {EN_DE} --split-sentences --input {corpus}/test.en",
        f"score {models[1]} {corpus}/test --pairs en-de",
        f"evaluate {models[1]} --test {corpus}/test --pairs en-de --json",
    ]
    (tmp_path / "program.py").write_text(
        "import sys\n"
        "from fsdp_mt_cli.main import main\n"
        f"for command in {commands}: main(command.split())\n"
        "print({'torch', 'fairseq', 'ctranslate2'} & set(sys.modules))\n"
    )
    assert run(f"python {tmp_path}/program.py").stdout.splitlines()[-1] == "{'ctranslate2'}"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sampling --seed 3", "CTranslate2 has no --seed"),
        ("--max-length-ratio 2", "CTranslate2 has no --max-length-ratio"),
        ("--term d1", "CTranslate2 has no terms"),
        ("--ranks 2 --shard-weights", "CTranslate2 has no --shard-weights"),
        ("--precision fp16 --device cpu", "no --precision fp16 on this cpu"),
        ("--tag bt", "no tag 'bt'"),
        ("{}", "no ensembles"),
    ],
)
def test_what_it_lacks_is_refused(flags, message, models):
    with pytest.raises(SystemExit, match=message):
        printed(f"translate {models[1]} {flags.format(models[0])} {EN_DE}")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("fsdp-mt.json", None, "without fsdp-mt.json.*Export it again"),
        ("fsdp-mt.json", lambda text: text[:40], "is damaged"),
        ("fsdp-mt.json", lambda _: json.dumps({"format_version": 2}).encode(), "Upgrade fsdp-mt"),
        ("model.bin", lambda content: content[:999], "CTranslate2 can't load"),
    ],
)
def test_an_older_or_damaged_export_gets_advice(name, change, message, models, tmp_path):
    path = shutil.copytree(models[1], tmp_path / "copy") / name
    if change:
        path.write_bytes(change(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(SystemExit, match=message):
        printed(f"translate {path.parent} {EN_DE}")
