"""`translate`, `evaluate`, `fairseq-generate` and the demo, on a briefly trained model."""

import json
import shutil

import pytest

from fairseq_plugins.translator import Translator
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.errors import CheckpointError, OptionError
from fsdp_mt.scoring import score
from fsdp_mt_cli import demo
from fsdp_mt_cli.main import main
from tests.commands import run
from tests.runs import OURS, PLUGIN, SAVERS, STOCK, flags, parse, train

EN_FR = Pair("en", "fr")


@pytest.fixture(scope="module")
def model(prepared, ranks, tmp_path_factory):
    """A save directory whose training data is gone."""
    folder = tmp_path_factory.mktemp("model")
    shutil.copytree(prepared, folder / "data")
    size = "--encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 32 --decoder-embed-dim 32"
    length = "--max-update 150 --max-tokens 400 --lr 0.01 --validate-interval 99 --save-interval 99"
    command = flags(folder / "data", folder, PLUGIN, OURS, SAVERS, size, length)
    ranks(2).run(train, f"{command} --max-source-positions 60")
    shutil.rmtree(folder / "data")
    return folder


def test_translate_gives_one_line_for_each_in_the_right_language(model):
    lines = ["e1 e2 e3", "", "e4 " * 100, "e5 e6"]
    process = run(f"fsdp-mt translate {model} --from en --to fr", stdin="\r\n".join(lines))
    outputs = process.stdout.split("\n")[:-1]
    assert [bool(line) for line in outputs] == [True, False, True, True]
    assert {word[0] for word in process.stdout.split()} == {"f"}
    assert "It is translated in parts" in process.stderr
    assert Translator(model).translate(lines[:1], Pair("en", "de"), 5)[0].startswith("d")


def test_batching_does_not_change_the_order(model, corpus):
    translator, lines = Translator(model), (corpus / "test.en").read_text().splitlines()
    together = translator.translate(lines, EN_FR, 1)
    assert together == [translator.translate([line], EN_FR, 1)[0] for line in lines]
    assert len(set(together)) > 1


def test_an_unknown_language_gets_the_known_ones(model):
    with pytest.raises(SystemExit, match=r"no language 'it'\. It knows en, fr, de"):
        main(["translate", str(model), "--from=en", "--to=it"])


def test_what_is_no_model_of_ours_is_refused(data, ranks, tmp_path):
    with pytest.raises(CheckpointError, match=r"neither checkpoint_best\.pt"):
        Translator(tmp_path)
    with pytest.raises(CheckpointError, match="There is no checkpoint"):
        Translator(tmp_path / "nowhere.pt")
    ranks(1).run(train, flags(data, tmp_path, PLUGIN, STOCK, "--max-update 1"))
    with pytest.raises(CheckpointError, match="Decode it with fairseq-generate"):
        Translator(tmp_path)


def test_evaluate_equals_the_sacrebleu_command(model, prepared, corpus, capsys):
    main(["evaluate", str(model), f"--data={prepared}", "--json", "--beam=2"])
    report = json.loads(capsys.readouterr().out)
    outputs = Translator(model).translate((corpus / "test.en").read_text().splitlines(), EN_FR, 2)
    scored = run(f"sacrebleu {corpus}/test.fr -m bleu chrf -w 6", stdin="\n".join(outputs) + "\n")
    bleu, chrf = json.loads(scored.stdout)

    assert list(report) == ["en-de", "en-fr", "mean"]
    assert report["en-fr"]["bleu"] == pytest.approx(bleu["score"], abs=1e-5)
    assert report["en-fr"]["chrf"] == pytest.approx(chrf["score"], abs=1e-5)
    assert bleu["signature"] in report["en-fr"]["signature"]
    assert report["mean"]["chrf"] == (report["en-de"]["chrf"] + report["en-fr"]["chrf"]) / 2
    assert report["en-fr"]["chrf"] > report["en-fr"]["copy_chrf"]


def test_evaluate_needs_references(model, prepared, data):
    with pytest.raises(SystemExit, match="no references for the split 'dev'"):
        main(["evaluate", str(model), f"--data={prepared}", "--split=dev"])
    with pytest.raises(SystemExit, match=r"has no prepared\.json"):
        main(["evaluate", str(model), f"--data={data}"])


def test_text_without_spaces_is_not_scored_as_one_word():
    assert "tok:zh" in score(["我有一只猫"], ["我有一只狗"], "zh_CN").signature
    assert score(["今日はとても良い天気ですね"], ["今日はとても良い天気ですよ"], "ja").bleu > 50


def generate_command(data, model):
    return f"{data} {PLUGIN} --task fsdp_translation --path {model}/checkpoint_best.pt -s en -t fr"


def test_fairseq_generate_takes_the_language_settings_from_the_checkpoint(model, prepared, corpus):
    process = run(
        f"fairseq-generate {generate_command(prepared, model)} --beam 3 --max-len-b 96 "
        "--remove-bpe sentencepiece --print-alignment"
    )
    rows = [line.split("\t") for line in process.stdout.splitlines()]
    found = {int(row[0][2:]): row[2] for row in rows if row[0].startswith("H-")}
    expected = Translator(model).translate((corpus / "test.en").read_text().splitlines(), EN_FR, 3)
    assert [found[index] for index in sorted(found)] == expected
    assert sum(row[0].startswith("A-") for row in rows) == len(expected)


def test_flags_and_data_that_contradict_the_checkpoint_are_refused(model, prepared, data):
    from fairseq import tasks

    from fsdp_mt.errors import DataError

    def set_up(command):
        return tasks.setup_task(parse(command, "get_generation_parser").task)

    with pytest.raises(
        OptionError, match="--encoder-langtok is tgt, but the model was trained with src"
    ):
        set_up(f"{generate_command(prepared, model)} --encoder-langtok tgt")
    with pytest.raises(DataError, match="not the model's dictionary"):
        set_up(generate_command(data, model))


def test_a_short_demo_leaves_its_data_model_and_scores(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(demo, "_PHRASES", {"train": 300, "valid": 5, "test": 10})
    monkeypatch.setattr(demo, "_UPDATES", 16)
    out = tmp_path / "my demo"
    main(["demo", f"--out={out}"])

    printed = capsys.readouterr().out
    assert "templated phrases" in printed
    assert "update    16 of 16" in printed
    assert len(printed.splitlines()) < 50
    assert "5 FSDP units, 4 recomputed layers" in (out / "train.log").read_text()
    assert (out / "model/checkpoint_best.pt").is_file()
    scores = json.loads((out / "scores.json").read_text())
    assert list(scores) == ["en-de", "en-fr", "en-es", "en-ru", "en-ja", "mean"]
