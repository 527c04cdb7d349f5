"""`--eval-bleu`, against the sacrebleu command on the raw files."""

import json
import random
import shutil

import pytest
import torch

from fairseq_plugins.translator import Translator
from fsdp_mt.corpus.folder import raw_files
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.scoring import score
from fsdp_mt.serialization.stored_tensors import read_all
from fsdp_mt_cli.main import main
from tests.support.checkpoints import read_checkpoint
from tests.support.commands import run
from tests.support.logs import logged
from tests.support.runs import OURS, PLUGIN, SAVERS, flags, refusal, train

WORDS = {
    "en": "dog cat house tree water fire bird road",
    "de": "Hund, Katze Häuser Bäume Wasser Feuer Vögel Straße",
    "zh": "小狗 猫 房子 树 水 火 鸟 道路",
    "ja": "いぬ ねこ 家 木 みず 火 トリ 道",
}
TARGETS = ("de", "zh", "ja")
SETTINGS = (
    "--lang-pairs en-de,en-zh,en-ja --langs en,de,zh,ja --encoder-embed-dim 32 "
    "--decoder-embed-dim 32 --encoder-layers 1"
)
SCORED = """--eval-bleu --eval-bleu-args '{"beam": 2}'"""


@pytest.fixture(scope="module")
def folder(ranks, tmp_path_factory):
    """Raw text in four scripts, its data folder, and a model that has half learnt it."""
    folder, rng = tmp_path_factory.mktemp("scripts"), random.Random(0)
    for split, size in {"train": 300, "valid": 11, "test": 1}.items():
        rows = [sorted(rng.sample(range(8), rng.randint(3, 6))) for _ in range(size)]
        for language, words in WORDS.items():
            space, end = ("", "。") if language in ("zh", "ja") else (" ", ".")
            lines = [space.join(words.split()[word] for word in row) + end for row in rows]
            if split == "valid":  # with a character that training lacks, and an empty line
                lines[0], lines[1] = f"{lines[0]} ☃", ""
            (folder / f"{split}.{language}").write_text("\n".join(lines) + "\n", encoding="utf-8")
    splits = [f"--{split}={folder / split}" for split in ("train", "valid", "test")]
    main(["prepare", "--pairs=en-de,en-zh,en-ja", *splits, f"--out={folder}/data", "--workers=1"])
    length = "--max-update 80 --max-tokens 300 --lr 0.01 --disable-validation --save-interval 99"
    ranks(1).run(train, flags(folder / "data", folder / "model", PLUGIN, OURS, SETTINGS, length))
    return folder


def from_model(folder, save_dir, *more):
    """A run that validates the model without changing it."""
    start = f"--finetune-from-model {folder}/model/checkpoint_last.pt --max-update 1 --lr 1e-30"
    return flags(folder / "data", save_dir, PLUGIN, OURS, SETTINGS, start, SCORED, *more)


def by_sacrebleu(folder, split):
    """Each direction's BLEU and chrF from the command, as JSON objects."""
    translator, results = Translator(folder / "model"), {}
    sources = (folder / f"{split}.en").read_text(encoding="utf-8").splitlines()
    for target in TARGETS:
        outputs = translator.translate(sources, f"en-{target}", beam=2)
        command = f"sacrebleu {folder}/{split}.{target} -l en-{target} -m bleu chrf -w 6"
        if "tok:char" in score(["a"], ["a"], target).signature:  # the command would ask for MeCab
            command += " -tok char"
        printed = run(command, stdin="\n".join(outputs) + "\n", env={"PYTHONUTF8": "1"}).stdout
        results[f"en-{target}"] = dict(zip(("bleu", "chrf"), json.loads(printed), strict=True))
    return results


@pytest.fixture(scope="module")
def expected(folder):
    results = by_sacrebleu(folder, "valid")
    scores = [each["score"] for row in results.values() for each in row.values()]
    assert 5 < min(scores) < max(scores) < 100, scores
    return results


def assert_scores(row, results):
    for metric in ("bleu", "chrf"):
        scores = {f"{metric}_{pair}": each[metric]["score"] for pair, each in results.items()}
        scores[metric] = sum(scores.values()) / len(scores)
        assert {key: row[key] for key in scores} == pytest.approx(scores, abs=6e-4)  # 3 decimals


@pytest.mark.parametrize(
    ("size", "options", "held_bytes"),
    [
        (1, "", None),
        (1, SAVERS, 0),
        (2, "--ddp-backend legacy_ddp", None),
        (2, SAVERS, None),
        (2, f"{SAVERS} --no-reshard-after-forward", 0),
        (2, f"{SAVERS} --not-fsdp-flatten-parameters --max-tokens-valid 400", 0),
        (2, "--pipeline-model-parallel --pipeline-devices 0,1,2", None),
        (3, SAVERS, 0),
        (3, SAVERS, 50_000),  # one of the two decoder layers
        (4, f"{SAVERS} --shard-group-size 2", 0),
    ],
)
def test_validation_equals_the_sacrebleu_command(
    size, options, held_bytes, folder, expected, ranks, tmp_path
):
    command = from_model(folder, tmp_path, "--max-tokens-valid 256", options)
    for rows in ranks(size).run(logged, command, held_bytes):
        assert_scores(rows["valid"][0], expected)


def test_evaluate_equals_the_sacrebleu_command(folder, expected, capsys):
    options = [f"--data={folder}/data", "--split=valid", "--beam=2", "--json"]
    main(["evaluate", f"{folder}/model", *options])
    report = json.loads(capsys.readouterr().out)
    for pair, results in expected.items():
        for metric, result in results.items():
            assert report[pair][metric] == pytest.approx(result["score"], abs=1e-6)
            assert result["signature"] in report[pair]["signature"]


def test_ranks_without_a_sentence_serve_the_others(folder, ranks, tmp_path):
    options = f"{SAVERS} --lang-pairs en-zh --valid-subset test"
    (source,), references = (
        (folder / f"test.{code}").read_text(encoding="utf-8").splitlines() for code in ("en", "zh")
    )
    scores = score(Translator(folder / "model").translate([source], "en-zh", 2), references, "zh")
    for rows in ranks(3).run(logged, from_model(folder, tmp_path, options), 0):
        assert rows["test"][0]["chrf"] == round(scores.chrf, 3) > 0


@pytest.mark.parametrize("precision", ["--bf16", "--fp16 --fp16-init-scale 1"])
def test_half_precision_scores_alike_sharded_or_not(precision, folder, ranks, tmp_path):
    options = f"{precision} --max-tokens-valid 400"
    (plain,) = ranks(1).run(logged, from_model(folder, tmp_path / "plain", options))
    sharded, _ = ranks(2).run(logged, from_model(folder, tmp_path, options, SAVERS), 0)
    for key in ("bleu_en-de", "bleu_en-zh", "bleu_en-ja", "chrf"):
        assert sharded["valid"][0][key] == plain["valid"][0][key] > 5


def test_scoring_changes_neither_training_nor_the_random_state(folder, ranks, tmp_path):
    options = f"{SAVERS} --lr 0.003 --dropout 0.2 --max-update 3 --validate-interval-updates 1"
    options += " --max-tokens-valid 400"
    sampled = """--eval-bleu-args '{"beam": 1, "sampling": true, "max_len_b": 9}'"""
    commands = {
        "with": from_model(folder, tmp_path / "with", options, sampled),
        "without": from_model(folder, tmp_path / "without", options).replace(SCORED, ""),
    }
    rows = {name: ranks(2).run(logged, command, 0)[0] for name, command in commands.items()}
    assert ["bleu" in rows[name]["valid"][-1] for name in rows] == [True, False]
    assert rows["with"]["updates"] == rows["without"]["updates"]
    states = [read_all(read_checkpoint(tmp_path / name / "checkpoint_last.pt")) for name in rows]
    weights = [state["model"] for state in states]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    for ours, theirs in zip(*(s["extra_state"]["random_states"] for s in states), strict=True):
        assert torch.equal(ours["cpu"], theirs["cpu"])


def test_a_directions_score_chooses_the_best_checkpoint(folder, ranks, tmp_path):
    best = "--best-checkpoint-metric chrf_en-zh --maximize-best-checkpoint-metric"
    harmful = (  # from the second update on
        "--lr-scheduler inverse_sqrt --warmup-init-lr 1e-30 --warmup-updates 1 --lr 0.5 "
        "--max-update 2 --save-interval-updates 1 --max-tokens-valid 400"
    )
    short = """--eval-bleu-args '{"beam": 1, "max_len_b": 20}'"""
    (rows,) = ranks(1).run(logged, from_model(folder, tmp_path, best, harmful, short))
    start, first, second = rows["valid"]
    assert (start["num_updates"], "best_chrf_en-zh" in first) == (0, False)
    assert second["best_chrf_en-zh"] == first["chrf_en-zh"] > second["chrf_en-zh"]
    state = read_checkpoint(tmp_path / "checkpoint_best.pt")
    assert state["optimizer_history"][-1]["num_updates"] == 1


def test_a_search_that_fairseq_refuses_fails_before_training(folder, ranks, tmp_path):
    command = from_model(folder, tmp_path, """--eval-bleu-args '{"sampling_topk": 5}'""")
    assert "requires --sampling" in ranks(1).run(refusal, train, command)[0]


@pytest.mark.parametrize(
    "options",
    [
        "--sampling-method concat --encoder-langtok tgt",
        "--sampling-method uniform --decoder-langtok --lang-tok-style mbart",
        "--sampling-method RoundRobin --encoder-langtok src --decoder-langtok",
        "--sampling-method temperature --encoder-langtok src --decoder-langtok "
        "--lang-tok-replacing-bos-eos --lang-tok-style mbart",
        "--virtual-epoch-size 200 --encoder-langtok tgt --lang-tok-replacing-bos-eos "
        "--left-pad-source False",
        """--langtoks '{"main": ("tgt", "tgt")}' --enable-lang-ids""",
    ],
)
def test_each_sampling_method_and_token_style_reaches_the_right_language(
    options, data, corpus, ranks, tmp_path
):
    shutil.copytree(data, tmp_path / "data")  # of whole words, which are learnt soonest
    (tmp_path / "data/raw").mkdir()
    for pair in (Pair("en", "de"), Pair("en", "fr")):
        for language, path in zip(pair, raw_files(tmp_path / "data", "valid", pair), strict=True):
            shutil.copy(corpus / f"valid.{language}", path)
    length = "--max-update 70 --max-tokens 200 --lr 0.01 --validate-interval 99 --save-interval 99"
    size = "--encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 32 --decoder-embed-dim 32"
    command = flags(tmp_path / "data", tmp_path, PLUGIN, OURS, length, size, SCORED)
    command = command.replace("--encoder-langtok src --decoder-langtok", "")
    (rows,) = ranks(1).run(logged, f"{command} --max-tokens-valid 999 {options}")
    translator, sources = Translator(tmp_path), (corpus / "valid.en").read_text().splitlines()
    for target in ("de", "fr"):
        outputs = translator.translate(sources, f"en-{target}", 2)
        assert {word[0] for line in outputs for word in line.split()} == {target[0]}
        scores = score(outputs, (corpus / f"valid.{target}").read_text().splitlines(), target)
        assert rows["valid"][0][f"chrf_en-{target}"] == round(scores.chrf, 3)
        assert rows["train"][-1][f"share_en-{target}"] > 0


def test_the_stock_bilingual_task_scores_on_sharded_ranks(data, ranks, tmp_path):
    command = (
        f"{data} {PLUGIN} --cpu --task translation -s en -t de --arch transformer --dropout 0 "
        "--encoder-layers 1 --decoder-layers 2 --encoder-embed-dim 32 --encoder-ffn-embed-dim 32 "
        "--encoder-attention-heads 2 --decoder-attention-heads 2 --min-params-to-wrap 0 "
        "--decoder-embed-dim 32 --decoder-ffn-embed-dim 32 "
        "--optimizer adam --max-tokens 200 --max-tokens-valid 60 --required-batch-size-multiple 1 "
        "--num-workers 0 --log-format none --validate-interval 99 --save-interval 99 --eval-bleu "
        """--eval-bleu-args '{"beam": 2, "max_len_b": 12}' --best-checkpoint-metric bleu """
    )
    assert "Add --maximize" in ranks(1).run(refusal, train, f"{command} --save-dir {tmp_path}")[0]
    command += "--maximize-best-checkpoint-metric --save-dir"
    (plain,) = ranks(1).run(logged, f"{command} {tmp_path} --lr 0.005 --max-update 50")
    start = f"--finetune-from-model {tmp_path}/checkpoint_best.pt --lr 1e-30 --max-update 1"
    for size in (2, 3):
        sharded = f"{command} {tmp_path}/{size} {start} --ddp-backend fully_sharded"
        for rows in ranks(size).run(logged, sharded, 0):
            assert rows["valid"][0]["bleu"] == plain["valid"][0]["bleu"] > 0
