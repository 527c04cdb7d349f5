"""`fsdp-mt evaluate`, with models that look their translations up."""

import contextlib
import json
import re
import shlex
import shutil
import sys
import weakref
from pathlib import Path

import pytest

from fsdp_mt.corpus.subwords import Subwords
from fsdp_mt.errors import CheckpointError
from fsdp_mt_cli import evaluate as command
from fsdp_mt_cli.main import main
from tests.support.commands import REPO, run
from tests.support.scored import FakeModel, sentences, write_lines

TEST = "--test test --pairs en-de"
SOURCES = [f"The dog number {number} runs across the street." for number in range(40)]
NEW = ["", " zwei\tWörter  ☃ ", "ein\u2028Haus", *sentences(3, 0.3)[3:]]
OLD = sentences(4, 0.36)


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    """What builds the model at each path. No two may be alive at once."""
    monkeypatch.chdir(tmp_path)
    write_lines(Path("test.en"), SOURCES)
    for name, seed in (("test.de", 1), ("test.fr", 5), ("second.de", 2)):
        write_lines(Path(name), sentences(seed, 0.2))
    builders = {
        "new": lambda: FakeModel({"en-de": NEW, "en-fr": OLD, "de-fr": NEW}, tags=["bt"]),
        "old": lambda: FakeModel({"en-de": OLD}),
    }
    alive = weakref.WeakSet()

    def load(path, _):
        assert not alive
        if str(path) not in builders:
            raise CheckpointError(f"{path} is missing.")
        alive.add(model := builders[str(path)]())
        return contextlib.nullcontext(model)

    monkeypatch.setattr(command, "_load_model", load)
    return builders


@pytest.fixture
def evaluate(capsys):
    def evaluate(options):
        capsys.readouterr()
        main(["evaluate", *shlex.split(options)])
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in options else printed

    return evaluate


@pytest.fixture
def sacrebleu():
    """The command. Its tokenizer flores200 finds the model spm.model where it would download it."""
    Path("spm.model").write_bytes(Subwords.train(sentences(1, 0.2), 300).model)
    Path("models").mkdir()
    shutil.copy("spm.model", "models/flores200sacrebleuspm")
    env = {"SACREBLEU": str(Path.cwd()), "NO_COLOR": "1"}
    return lambda options: run(f"sacrebleu {options} -w 6", env=env).stdout


METRICS = {
    ("bleu", "chrf"): "-m bleu chrf",
    ("spbleu", "chrfpp"): "-m bleu chrf -tok flores200 --chrf-word-order 2",
}


@pytest.mark.parametrize(
    ("flag", "references"),
    [("", "out/en-de.ref1"), ("--ref second.de", "test.de second.de")],
    ids=["one reference", "two references"],
)
def test_every_metric_and_interval_is_that_of_sacrebleu(flag, references, evaluate, sacrebleu):
    row = evaluate(f"new {TEST} {flag} --spm spm.model --save out --confidence --json")["en-de"]
    for keys, flags in METRICS.items():
        results = json.loads(sacrebleu(f"{references} -i out/en-de.hyp {flags} --confidence"))
        for key, result in zip(keys, results, strict=True):
            assert row[key] == pytest.approx(result["score"], abs=1e-6)
            assert row[f"{key}_ci"] == result["confidence_var"] > 0
            signature = row.get(f"{key}_signature", row["signature"])
            assert result["signature"] in re.sub(r"spm-[\da-f]{8}", "flores200", signature)
        if "bleu" in keys:
            assert f"ratio = {row['length_ratio']:.3f} " in results[0]["verbose_score"]
    copying = json.loads(sacrebleu(f"{references} -i out/en-de.src -m chrf"))
    assert row["copy_chrf"] == pytest.approx(copying["score"], abs=1e-6)


@pytest.mark.parametrize(
    ("flag", "references"),
    [("", "test.de"), ("--ref second.de --confidence", "out/en-de.ref1 out/en-de.ref2")],
    ids=["one reference", "two references"],
)
def test_every_p_value_is_that_of_sacrebleu(flag, references, evaluate, sacrebleu):
    row = evaluate(f"new --against old {TEST} {flag} --spm spm.model --save out --json")["en-de"]
    for keys, flags in METRICS.items():
        systems = "-i out/en-de.against out/en-de.hyp --paired-bs -f text"
        table = sacrebleu(f"{references} {systems} {flags}")
        assert re.findall(r"\(p = ([\d.]+)\)", table) == [f"{row[f'{k}_p']:.4f}" for k in keys]
        scores = [figures[key] for figures in (row["against"], row) for key in keys]
        printed = list(map(float, re.findall(r"([\d.]+) \([\d.]+ ±", table)))
        assert printed == pytest.approx(scores, abs=1e-6)
        assert row.get(f"{keys[1]}_signature", row["signature"]).split("|nrefs")[-1] in table
    assert len({row[f"{key}_p"] for keys in METRICS for key in keys}) > 2


def test_a_tie_gets_a_warning_about_its_p_value(evaluate, caplog):
    evaluate(f"new --against old {TEST}")
    assert not caplog.text
    evaluate(f"old --against old {TEST}")
    assert "same score in en-de." in caplog.text


def test_means_by_language_leave_the_top_level_keys_alone(evaluate):
    report = evaluate("new --test test --pairs en-de,en-fr,de-fr --json")
    assert list(report) == ["en-de", "en-fr", "de-fr", "mean"]
    chrf = {name: row["chrf"] for name, row in report.items()}
    sources, targets = (
        {code: mean["chrf"] for code, mean in report["mean"][side].items()}
        for side in ("by_source", "by_target")
    )
    assert sources == {"en": (chrf["en-de"] + chrf["en-fr"]) / 2, "de": chrf["de-fr"]}
    assert targets == {"de": chrf["en-de"], "fr": (chrf["en-fr"] + chrf["de-fr"]) / 2}

    lines = evaluate("new --test test --pairs en-de,en-fr,de-fr").splitlines()
    assert [line.split("  ")[0] for line in lines[4:9]] == [
        *("mean", "from en", "from de", "into de", "into fr")
    ]
    assert lines[5].split()[3] == f"{sources['en']:.1f}"
    assert lines[-1].startswith("en-de, en-fr, de-fr BLEU|nrefs:1|")


def test_a_data_folder_keeps_zero_shot_directions_out_of_its_means(evaluate, models, prepared):
    class Copier(FakeModel):
        def translate(self, lines, *_, **options):
            return lines

    models["copier"] = lambda: Copier({"en-de": [], "en-fr": []})
    report = evaluate(f"copier --against copier --data {prepared} --zero-shot --json")
    assert list(report["mean"]["by_source"]) == ["en"]
    assert list(report["mean_zero_shot"]["by_source"]) == ["de", "fr"]
    assert report["mean"]["against"]["chrf"] == report["mean"]["copy_chrf"]
    assert evaluate(f"copier --data {prepared}").endswith("--zero-shot adds de-en and 3 more.\n")


def test_an_unknown_language_is_marked_and_left_out_of_the_mean(evaluate, models):
    shutil.copy("test.de", "test.bem")
    models["two"] = lambda: FakeModel({"en-de": SOURCES[:10] + [""] * 30, "en-bem": OLD})
    report = evaluate("two --test test --pairs en-de,en-bem --json")
    assert [row["wrong_language"] for row in report.values()] == [0.25, None, 0.25]
    printed = evaluate("two --test test --pairs en-de,en-bem")
    assert printed.splitlines()[1].split()[-2] == "25.0%"
    assert printed.splitlines()[2].split()[-2:] == ["n/a", "n/a"]
    assert "doesn't know bem." in printed


def test_the_beam_and_the_tag_reach_the_model(evaluate, models):
    model = models["new"]()
    models["kept"] = lambda: model
    evaluate(f"kept {TEST} --beam 3 --tag bt")
    assert model.calls == [("en-de", 3, "bt")]


def test_a_finished_direction_is_saved_before_the_next_starts(evaluate, models):
    models["stopped"] = lambda: FakeModel({"en-de": OLD, "en-fr": KeyboardInterrupt()})
    with pytest.raises(SystemExit, match="130"):
        evaluate("stopped --test test --pairs en-de,en-fr --save out")
    assert Path("out/en-de.hyp").read_text(encoding="utf-8").splitlines() == OLD


def test_overwriting_leaves_no_stale_file_of_a_direction(evaluate):
    evaluate(f"new --against old {TEST} --ref second.de --save out --table out/scores.md")
    for name in ("en-de.notes", "en-fr.hyp"):
        Path("out", name).touch()
    evaluate(f"old {TEST} --save out --table out/scores.md --overwrite")
    assert sorted(path.name for path in Path("out").iterdir()) == [
        *("en-de.hyp", "en-de.notes", "en-de.ref1", "en-de.src", "en-fr.hyp", "scores.md")
    ]
    assert Path("out/en-de.hyp").read_text(encoding="utf-8").splitlines() == OLD
    assert "model" not in Path("out/scores.md").read_text(encoding="utf-8")


def test_tables_and_the_heat_map_are_written(evaluate):
    files = "--table a/t.csv --table t.TEX --heat-map b/map.png --heat-map-of bleu"
    row = evaluate(f"new --against old {TEST} {files} --json")["en-de"]
    _, own, other, *_ = Path("a/t.csv").read_text().splitlines()
    assert own.startswith(f"en-de,new,{row['bleu']},{row['bleu_p']},")
    assert other.startswith(f"en-de,old,{row['against']['bleu']},,")
    assert r"\toprule" in Path("t.TEX").read_text()
    assert Path("b/map.png").read_bytes().startswith(b"\x89PNG")


def test_a_file_that_appears_meanwhile_is_kept_and_so_are_the_scores(evaluate, models, capsys):
    models["slow"] = lambda: Path("t.md").write_text("mine") and models["old"]()
    with pytest.raises(SystemExit, match="exists already"):
        evaluate(f"slow {TEST} --table t.md")
    assert Path("t.md").read_text() == "mine"
    assert "en-de" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--test test", "--test needs --pairs"),
        (f"{TEST} --split valid", "--split needs --data"),
        (f"{TEST} --zero-shot", "--zero-shot needs --data"),
        ("--data d --ref second.de", "--ref needs --test"),
        ("--data d --pairs en-de", "--pairs needs --test"),
        (f"{TEST} --overwrite", "--overwrite needs --save or --table or --heat-map"),
        (f"{TEST} --heat-map-of bleu", "--heat-map-of needs --heat-map"),
        (f"{TEST} --heat-map m.png --heat-map-of spbleu", "Give it with --spm"),
        (f"{TEST} --heat-map m.bmp", "End the name in .png, .pdf or .svg"),
        (f"{TEST} --table t.txt", "End the name in .md, .tex or .csv"),
        (f"{TEST} --table mine.md", "mine.md exists already"),
        (f"{TEST} --table test.de/t.md", "needs a folder at test.de"),
        (f"{TEST} --save test.de", "needs a folder at test.de"),
        (f"{TEST} --save .", "would replace en-de.ref2"),
        (f"{TEST} --spm test.de", "not a sentencepiece model"),
        (f"{TEST} --ref mine.md", "has 0 sentences, but --test has 40"),
        (f"{TEST} --against lost", "--against: lost is missing"),
        (f"{TEST} --against old --tag bt", "--against: The model has no tag bt"),
        ("--test test --pairs en-de,en-fr --against old", "--against: .* language of en-fr"),
    ],
)
def test_faults_are_reported_before_the_model_is_loaded(options, message, evaluate, models):
    models["unused"] = lambda: pytest.fail("The model was loaded.")
    Path("mine.md").touch()
    Path("en-de.ref2").touch()
    with pytest.raises(SystemExit, match=message):
        evaluate(f"unused {options}")


def test_a_missing_matplotlib_is_reported_first(evaluate, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "en-de" in evaluate(f"old {TEST}")
    with pytest.raises(SystemExit, match=r"needs matplotlib.*\[plot\]"):
        evaluate(f"lost {TEST} --heat-map map.png")


def test_the_command_itself_imports_neither_torch_nor_fairseq():
    Path("program.py").write_text(
        "import contextlib, sys\n"
        "from fsdp_mt_cli import evaluate, main\n"
        "from tests.support.scored import FakeModel\n"
        "evaluate._load_model = lambda *_: contextlib.nullcontext(FakeModel({'de-en': []}))\n"
        f"main.main('evaluate a --against b {TEST} --save out --table t.md'.split())\n"
        "print({'torch', 'fairseq', 'matplotlib'} & set(sys.modules))\n"
    )
    printed = run("python program.py", env={"PYTHONPATH": str(REPO)}).stdout
    assert printed.splitlines()[-1] == "set()"
