"""`translate`, `evaluate` and `fairseq-generate`, on a briefly trained model."""

import io
import json
import os
import select
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from fairseq_plugins.translator import Translator
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.errors import CheckpointError, DataError, OptionError
from fsdp_mt.scoring import score
from fsdp_mt_cli.main import main
from tests.support.commands import last_line, run
from tests.support.runs import OURS, PLUGIN, SAVERS, STOCK, flags, parse, train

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


@pytest.mark.parametrize(
    ("encoding", "bad"),
    [("utf-8", b"\xff"), ("utf-8", b"a" * 1_000_001), ("utf-16-le", b"\x00\xdc")],
    ids=["bad byte", "too long", "half a character"],
)
def test_the_lines_before_a_bad_one_are_translated(encoding, bad, model, monkeypatch, capsys):
    content = "\ufeffe1 e2\ne3\n".encode(encoding) + bad + "\ne4\n".encode(encoding)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    with pytest.raises(SystemExit, match="Line 3 of the input"):
        main(["translate", str(model), "--from=en", "--to=fr"])
    written = capsys.readouterr().out.splitlines()
    assert written == Translator(model).translate(["e1 e2", "e3"], EN_FR)


def test_each_line_is_answered_while_the_pipe_stays_open(model, monkeypatch):
    (stdin, questions), (answers, stdout) = os.pipe(), os.pipe()
    lines = ["e1 e2", "e3"]

    def converse():
        with open(questions, "wb", buffering=0) as pipe:
            for line in lines:
                pipe.write(f"{line}\n".encode())
                assert select.select([answers], [], [], 60)[0], f"{line} got no answer"
                yield os.read(answers, 1000).decode().rstrip("\n")

    with open(stdin) as reader, open(stdout, "w") as writer, ThreadPoolExecutor() as pool:
        heard = pool.submit(list, converse())
        with monkeypatch.context() as patch:
            patch.setattr("sys.stdin", reader)
            patch.setattr("sys.stdout", writer)
            main(["translate", str(model), "--from=en", "--to=fr"])
    os.close(answers)
    assert heard.result() == Translator(model).translate(lines, EN_FR)


def test_batching_does_not_change_the_order(model, corpus):
    translator, lines = Translator(model), (corpus / "test.en").read_text().splitlines()
    together = translator.translate(lines, EN_FR, 1)
    assert together == [translator.translate([line], EN_FR, 1)[0] for line in lines]
    assert len(set(together)) > 1


def test_the_python_api_takes_plain_values_and_reports_an_untrained_direction(model, caplog):
    translator = Translator(str(model))
    assert translator.languages == ["en", "fr", "de"]
    outputs = translator.translate(iter(["e1 e2", " \t", "e3\ne4"]), "en-fr")
    assert outputs[:2] == [*translator.translate(["e1 e2"], EN_FR, 5), ""]
    assert len(outputs) == 3
    assert "not on" not in caplog.text
    assert translator.translate([], "de-fr") == []
    assert "trained on en-de, en-fr, but not on de-fr" in caplog.text
    with pytest.raises(TypeError, match="list of lines"):
        translator.translate("e1 e2", "en-fr")
    with pytest.raises(OptionError, match="at least 1"):
        translator.translate(["e1"], "en-fr", beam=0)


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


def test_confidence_intervals_are_those_of_the_sacrebleu_command(model, prepared, corpus, capsys):
    main(["evaluate", str(model), f"--data={prepared}", "--json", "--confidence"])
    row = json.loads(capsys.readouterr().out)["en-fr"]
    outputs = Translator(model).translate((corpus / "test.en").read_text().splitlines(), EN_FR)
    command = f"sacrebleu {corpus}/test.fr -m bleu chrf -w 6 --confidence"
    bleu, chrf = json.loads(run(command, stdin="\n".join(outputs) + "\n").stdout)
    assert (row["bleu_ci"], row["chrf_ci"]) == (bleu["confidence_var"], chrf["confidence_var"])
    assert min(row["bleu_ci"], row["chrf_ci"]) > 0
    assert row["signature"] == f"BLEU|{bleu['signature']} chrF2|{chrf['signature']}"


def test_a_chosen_tokenizer_scores_as_the_sacrebleu_command(model, prepared, corpus, capsys):
    outputs = Translator(model).translate((corpus / "test.en").read_text().splitlines(), EN_FR, 1)
    scores = set()
    for name in ("none", "char"):
        main(f"evaluate {model} --data={prepared} --json --beam=1 --tokenize={name}".split())
        command = f"sacrebleu {corpus}/test.fr -w 6 --score-only --tokenize {name}"
        expected = float(run(command, stdin="\n".join(outputs) + "\n").stdout)
        actual = json.loads(capsys.readouterr().out)["en-fr"]["bleu"]
        assert actual == pytest.approx(expected, abs=1e-5)
        scores.add(actual)
    assert len(scores) == 2


def test_zero_shot_directions_are_marked_and_stay_out_of_the_mean(model, prepared, corpus, capsys):
    command = ["evaluate", str(model), f"--data={prepared}", "--beam=1", "--zero-shot"]
    main([*command, "--json"])
    report = json.loads(capsys.readouterr().out)
    untrained = ["de-en", "de-fr", "fr-de", "fr-en"]
    assert list(report) == ["en-de", "en-fr", *untrained, "mean", "mean_zero_shot"]
    assert [name for name, row in report.items() if row.get("zero_shot")] == untrained
    for name, pairs in (("mean", ["en-de", "en-fr"]), ("mean_zero_shot", untrained)):
        mean = sum(report[pair]["chrf"] for pair in pairs) / len(pairs)
        assert report[name]["chrf"] == pytest.approx(mean)
    german, french = ((corpus / f"test.{code}").read_text().splitlines() for code in ("de", "fr"))
    outputs = Translator(model).translate(german, "de-fr", 1)
    assert report["de-fr"]["chrf"] == score(outputs, french, "fr").chrf > 0

    main([*command, "--confidence"])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines if line.endswith(" zero-shot")] == untrained
    assert lines[1].split()[:3] == ["en-de", f"{report['en-de']['bleu']:.1f}", "±"]
    assert "tok:13a" in lines[-1]


def test_evaluate_needs_references(model, prepared, data):
    with pytest.raises(SystemExit, match="no references for the split 'dev'"):
        main(["evaluate", str(model), f"--data={prepared}", "--split=dev"])
    with pytest.raises(SystemExit, match=r"has no prepared\.json"):
        main(["evaluate", str(model), f"--data={data}"])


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


def set_up(command):
    from fairseq import tasks

    return tasks.setup_task(parse(command, "get_generation_parser").task)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--encoder-langtok tgt", "--encoder-langtok is tgt, but the model was trained with src"),
        ("--lang-tok-style mbart", "--lang-tok-style is mbart"),
        ("--lang-tok-replacing-bos-eos", "--lang-tok-replacing-bos-eos is True"),
        ("--langs de,en,fr", "--langs is"),
        ("--lang-dict {folder}/langs.txt", "--lang-dict is"),
        ("""--langtoks '{{"main": ("tgt", None)}}'""", "--langtoks is"),
    ],
)
@pytest.mark.parametrize("task", ["fsdp_translation", "translation_multi_simple_epoch"])
def test_flags_that_contradict_the_checkpoint_are_refused(
    task, options, message, model, prepared, tmp_path
):
    (tmp_path / "langs.txt").write_text("de\nen\nfr\n")
    options = options.format(folder=tmp_path)
    with pytest.raises(OptionError, match=message):
        set_up(f"{generate_command(prepared, model)} --task {task} {options}")


def test_data_that_contradicts_the_checkpoint_is_refused(model, prepared, data):
    with pytest.raises(DataError, match="not the model's dictionary"):
        set_up(generate_command(data, model))
    with pytest.raises(DataError, match="not the model's dictionary"):
        set_up(f"{generate_command(prepared, model)} --fixed-dictionary {data}/dict.txt")


@pytest.mark.parametrize("task", ["fsdp_translation", "translation_multi_simple_epoch"])
def test_a_stock_tasks_checkpoint_gives_its_language_settings_too(task, data, ranks, tmp_path):
    ranks(1).run(train, flags(data, tmp_path, PLUGIN, STOCK, "--max-update 1"))
    command = f"{generate_command(data, tmp_path)} --task {task}"
    found = set_up(command)
    assert (found.langs, tuple(found.args.langtoks["main"])) == (["en", "fr", "de"], ("src", "tgt"))
    assert set_up(f"{command} --lang-dict {data}/langs.txt --decoder-langtok").langs == found.langs
    with pytest.raises(OptionError, match="--encoder-langtok is tgt"):
        set_up(f"{command} --encoder-langtok tgt")


def test_fairseq_interactive_takes_the_settings_and_refuses_others(model, prepared):
    command = f"fairseq-interactive {generate_command(prepared, model)}"
    subwords = f"--bpe sentencepiece --sentencepiece-model {prepared}/spm.model"
    process = run(f"{command} {subwords} --max-len-b 96", stdin="e1 e2 e3\n")
    found = [line.split("\t")[2] for line in process.stdout.splitlines() if line.startswith("D-")]
    assert found == Translator(model).translate(["e1 e2 e3"], EN_FR)
    refused = run(f"{command} --encoder-langtok tgt", fails=True)
    assert last_line(refused).startswith("fsdp-mt: --encoder-langtok is tgt, but")


def test_raw_text_for_fairseq_interactive_gets_a_warning(model, prepared, caplog):
    task = set_up(generate_command(prepared, model))
    task.get_interactive_tokens_and_lengths([" ".join(task.subwords.encode(["e1 e2"])[0])], str)
    assert "--bpe sentencepiece" not in caplog.text
    task.get_interactive_tokens_and_lengths(["e1 e2"], str)
    assert "--bpe sentencepiece" in caplog.text
