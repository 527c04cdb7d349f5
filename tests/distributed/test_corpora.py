"""Runs on a folder with several corpora: their weights, stages, tags, and figures in the log."""

import json
import shutil
from unittest import mock

import pytest

from fairseq_plugins.launch.preflight import check_run
from fairseq_plugins.launch.recipe_runs import compose_recipe
from fairseq_plugins.tasks.mixing.mix_options import stages_of
from fairseq_plugins.tasks.task_options import to_stock_args
from fsdp_mt.errors import FsdpMtError
from tests.support.commands import RECIPES
from tests.support.corpora import add_corpus, streamed
from tests.support.logs import logged
from tests.support.runs import PLUGIN, SAVERS, parse
from tests.support.validation import printed, validate


@pytest.fixture(scope="module")
def mixed(prepared, tmp_path_factory):
    """bt has no validation set, and `no` has no test set. law and `no` bring new directions."""
    folder = shutil.copytree(prepared, tmp_path_factory.mktemp("mixed") / "data")
    add_corpus(folder, "bt", "en-de")
    add_corpus(folder, "law", "cs-en", "valid", "test")
    add_corpus(folder, "no", "en-it")
    return folder


def test_the_log_has_each_corpuss_share_and_validation_loss(mixed, ranks, tmp_path):
    options = "--corpus-weights main=5,bt=3,law=2,no=0 --max-tokens 9000 --virtual-epoch-size 99999"
    rows = ranks(1).run(logged, streamed(mixed, tmp_path, options, "--max-update 5"))[0]
    shares = {k.rpartition("_")[2]: v for k, v in rows["train"][-1].items() if "share_corpus" in k}
    assert shares == pytest.approx({"main": 0.5, "bt": 0.3, "law": 0.2, "no": 0}, abs=0.02)
    (valid,) = rows["valid"]
    assert [key for key in valid if "corpus" in key] == [
        f"loss_corpus_{x}" for x in ("main", "law", "no")
    ]
    assert valid["loss_corpus_law"] == valid["loss_cs-en"] != valid["loss_corpus_main"]


def test_a_stage_begins_at_its_update_also_after_a_resume_on_other_ranks(mixed, ranks, tmp_path):
    stages = [
        {"updates": 3, "corpus_weights": {"bt": 1}},
        {"updates": 1},
        {"corpus_weights": "law=1"},
    ]
    options = f"--stages '{json.dumps(stages)}' --corpus-weights main=1 --log-interval 1"

    def run(folder, size, until):
        layout = f"--update-freq {2 // size} --max-update {until} --disable-validation"
        return ranks(size).run(logged, streamed(mixed, tmp_path / folder, options, layout))[0]

    whole, parts = run("a", 1, 6), [run("b", 2, 2), run("b", 1, 3), run("b", 2, 6)]
    for rows in (whole["train_inner"], [row for part in parts for row in part["train_inner"]]):
        read = [[key for key in row if "share_corpus" in key and row[key]] for row in rows]
        assert read == [[f"share_corpus_{name}"] for name in ["bt"] * 3 + ["main"] + ["law"] * 2]
    updates = [update for part in parts for update in part["updates"]]
    assert updates == [pytest.approx(update, rel=1e-4) for update in whole["updates"]]


def decoded_sources(command):
    """The log, and the start of each source that validation has decoded."""
    from fairseq_plugins.models.stacks import Encoder

    encode, seen = Encoder.forward_torchscript, set()  # which only a search calls

    def watch(encoder, inputs):
        for row in inputs["src_tokens"]:
            start = (encoder.dictionary[token] for token in row[row != encoder.padding_idx][:2])
            seen.add(" ".join(symbol for symbol in start if symbol[0] in "_<"))
        return encode(encoder, inputs)

    with mock.patch.object(Encoder, "forward_torchscript", watch):
        return logged(command), seen


def test_validation_scores_each_direction_with_the_tag_of_its_corpus(mixed, ranks, tmp_path):
    options = (
        """--tagged-corpora bt,main --eval-bleu --eval-bleu-args '{"beam": 1, "max_len_b": 4}'"""
    )
    command = streamed(mixed, tmp_path, options, SAVERS, "--max-update 2 --valid-subset test")
    rows, seen = ranks(1).run(decoded_sources, command)[0]
    assert seen == {"__en__ <tag:main>", "__cs__"}
    (valid,) = rows["test"]
    assert {key for key in valid if "chrf_" in key} == {"chrf_cs-en", "chrf_en-de", "chrf_en-fr"}

    command = (
        f"{mixed} {PLUGIN} --cpu --task fsdp_translation --path {tmp_path}/checkpoint_last.pt "
        "--max-tokens 200 --num-workers 0 --log-format none --valid-subset test"
    )
    same, untagged = (
        ranks(1).run(printed, validate, f"{command} {more}")[0]["test"]
        for more in ("", "--tagged-corpora bt")
    )
    keys = ("loss", "loss_corpus_main", "loss_corpus_law", "loss_en-de")
    assert [same[key] for key in keys] == [valid[key] for key in keys]
    assert untagged["loss_corpus_law"] == valid["loss_corpus_law"]
    assert untagged["loss_corpus_main"] != valid["loss_corpus_main"]


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ("--loader fairseq", "reads only the corpus main. To train on bt, law, no too"),
        ("--corpus-weights main=1,law=1", "No weight is given for bt, no, so"),
        ("--valid-subset valid,test", "There is no test data for en-it, so the run validates"),
    ],
)
def test_text_that_a_run_leaves_out_gets_a_warning(options, warning, mixed, tmp_path, caplog):
    check_run(parse(streamed(mixed, tmp_path, options)))
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--tagged-corpora bt,laws", "names the corpus 'laws', .* Did you mean law"),
        ("--tagged-corpora bt --loader fairseq", "--tagged-corpora needs the stream"),
        ("--lang-pairs en-it --valid-subset test", "has no test data for en-it"),
        ("--best-checkpoint-metric loss_en-it --valid-subset test", "needs test data for en-it"),
        ("--best-checkpoint-metric loss_corpus_bt", "needs valid data for bt"),
        ("--best-checkpoint-metric loss_corpus_law --lang-pairs en-de", "needs valid data for law"),
    ],
)
def test_what_the_corpora_lack_is_refused_before_training(options, message, mixed, tmp_path):
    with pytest.raises(FsdpMtError, match=message):
        check_run(parse(streamed(mixed, tmp_path, options)))


@pytest.mark.parametrize(
    ("override", "stages", "tags"),
    [
        ("corpus_weights=main=3,bt=1", [(None, {"main": 3, "bt": 1})], None),
        ("corpus_weights={main:3,no:1}", [(None, {"main": 3, "no": 1})], None),
        (
            "stages=[{updates:2,corpus_weights:{bt:1}},{updates:2}]",
            [(2, {"bt": 1}), (2, None)],
            None,
        ),
        ("tagged_corpora=no", [(None, None)], ["no"]),
        ("tagged_corpora=bt,law", [(None, None)], ["bt", "law"]),
        ("tagged_corpora=[no,bt]", [(None, None)], ["no", "bt"]),
    ],
)
def test_overrides_name_corpora(override, stages, tags, mixed, tmp_path):
    given = [f"task.data={mixed}", f"checkpoint.save_dir={tmp_path}", "task.loader=stream"]
    cfg = compose_recipe(RECIPES / "tiny.yaml", [*given, f"task.{override}"])
    check_run(cfg)
    args = to_stock_args(cfg.task)
    assert ([stage[:2] for stage in stages_of(args)], args.tagged_corpora) == (stages, tags)


def test_a_name_like_a_number_stays_text():
    cfg = compose_recipe(RECIPES / "tiny.yaml", ["task.data=data", "task.tagged_corpora=2026_01"])
    assert to_stock_args(cfg.task).tagged_corpora == ["2026_01"]
