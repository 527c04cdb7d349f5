"""An option that fairseq would ignore is refused or warned of, by name."""

import shutil

import pytest

from fairseq_plugins.config.nodes import set_option
from fairseq_plugins.launch.preflight import check_run
from fsdp_mt.errors import OptionError
from tests.support.runs import OURS, PLUGIN, STOCK, flags, parse

FOLDERS = """--extra-data '{"mined": "DATA"}'"""
PAIRS = """--extra-lang-pairs '{"mined": "de-en"}'"""
TAGS = """--langtoks-specs main,mined --langtoks '{"mined": ("src.mined", "tgt")}'"""


@pytest.fixture(params=[OURS, STOCK], ids=["ours", "stock"])
def config(request, data, tmp_path):
    return lambda options: parse(
        flags(data, tmp_path, PLUGIN, request.param, options.replace("DATA", str(data)))
    )


def test_subwords_cannot_be_sampled(config):
    cfg = config("")
    set_option(cfg, "bpe", {"_name": "sentencepiece", "sentencepiece_enable_sampling": False})
    check_run(cfg)
    cfg.bpe.sentencepiece_enable_sampling = True
    with pytest.raises(OptionError, match="--sentencepiece-enable-sampling can't"):
        check_run(cfg)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("""--langtoks '{"main": ("src.news", "tgt")}'""", "the tag 'src.news'"),
        ("""--langtoks '{"main": (None, "tgt.news")}'""", "the tag 'tgt.news'"),
        ("""--langtoks '{"main": ("source", "tgt")}'""", "the tag 'source'"),
        ("""--langtoks '{"main": ("src", "src")}'""", "can't start targets with 'src'"),
        ("""--langtoks '{"main": "src"}'""", "needs two tags for 'main'"),
        (FOLDERS, "--extra-data has 'mined' and --extra-lang-pairs doesn't"),
        (PAIRS, "--extra-lang-pairs has 'mined' and --extra-data doesn't"),
    ],
)
def test_what_would_be_another_run_is_refused(options, message, config):
    with pytest.raises(OptionError, match=message):
        check_run(config(options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (f"{FOLDERS} {PAIRS} {TAGS}", "The validation sets of --extra-data are unused"),
        (f"{FOLDERS} {PAIRS} --disable-validation", "'mined' data gets no language tokens"),
        (TAGS, "--langtoks has 'mined', which is unused"),
        ("--langtoks-specs main,news", "'news', which adds no tokens"),
        ("--sampling-method uniform --sampling-temperature 5", "--sampling-temperature is unused"),
        ("--sampling-method concat --virtual-data-size 50", "--virtual-data-size doesn't set"),
        (
            f"""--sampling-weights '{{"main:en-de": 1}}' --sampling-weights-from-file {__file__}""",
            "--sampling-weights is unused",
        ),
        (f"{FOLDERS} {PAIRS} {TAGS} --disable-validation --sampling-temperature 5", None),
    ],
)
def test_the_rest_gets_one_warning(options, message, config, caplog):
    check_run(config(options))
    warnings = [r.getMessage() for r in caplog.records if r.name.endswith("unused_options")]
    assert [message in warning for warning in warnings] == [True] * bool(message)


SHARING = "--enable-reservsed-directions-shared-datasets --lang-pairs en-de,de-en"


def warnings_of(cfg, caplog):
    check_run(cfg)
    return [r.getMessage() for r in caplog.records if r.name.endswith("unused_options")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--source-dict DATA/dict.txt --fixed-dictionary DATA/dict.txt", "exclude each other"),
        ("-s en", "needs both -s and -t"),
        ("--combine-val --valid-subset test", "loads only valid and its parts, and not test"),
    ],
)
def test_options_that_clash_are_refused(options, message, config):
    with pytest.raises(OptionError, match=message):
        check_run(config(options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("""--langtoks '{"main": ("tgt", "tgt")}'""", "--encoder-langtok is unused"),
        ("""--langtoks '{"main": ("src", None)}'""", "--decoder-langtok is unused"),
        ("-s en -t de", "only en-de is trained"),
        ("-s en -t de --lang-pairs en-de --virtual-epoch-size 9", "no effect with -s and -t"),
        ("--sampling-method RoundRobin --data-buffer-size 3", "samples as concat"),
        ("""--sampling-method uniform --sampling-weights '{"a": 1}'""", "uniform is unused"),
        ("--upsample-primary 2", "the data has no train1"),
        ("--load-alignments", "--load-alignments has no effect"),
        ("--enable-lang-ids", "--enable-lang-ids"),
        ("--required-seq-len-multiple 8", "--required-seq-len-multiple has no effect"),
        ("--data-buffer-size 3", "--data-buffer-size has no effect"),
        ("--num-shards 2", "--num-shards has no effect on training"),
        ("--gen-subset valid", "--gen-subset has no effect on training"),
        ("--skip-remainder-batch", "--skip-remainder-batch has no effect"),
        (f"--skip-remainder-batch --update-freq 2 --curriculum 2 {SHARING}", None),
    ],
)
def test_options_of_the_data_without_effect_get_one_warning(options, message, config, caplog):
    assert [message in each for each in warnings_of(config(options), caplog)] == [True] * bool(
        message
    )


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        (STOCK, "--grouped-shuffling", "--grouped-shuffling has no effect"),
        (STOCK, "--truncate-source", "long sources are still skipped"),
        (STOCK, "--sampling-method RoundRobin --curriculum 1", "shuffling for good"),
        (
            STOCK,
            "--sampling-method RoundRobin --update-ordered-indices-seed",
            "-seed has no effect",
        ),
        (OURS, f"{SHARING} --truncate-source", "each direction loads its own corpus"),
        (OURS, """--eval-bleu-args '{"beam": 2}'""", "no effect without --eval-bleu"),
        (OURS, "--eval-bleu --max-valid-steps 1", "scores the whole subset"),
        (
            OURS,
            """--eval-bleu --eval-bleu-args '{"unnormalized": true, "lenpen": 2}'""",
            "lenpen has no effect with unnormalized",
        ),
        (
            OURS,
            """--lang-tok-replacing-bos-eos --langtoks '{"main": (None, None)}'""",
            "no effect without language tokens",
        ),
    ],
)
def test_warnings_of_one_task(task, options, message, data, tmp_path, caplog):
    cfg = parse(flags(data, tmp_path, PLUGIN, task, options))
    assert any(message in each for each in warnings_of(cfg, caplog))


def test_keys_of_decoding_in_a_recipe_are_warned_of_or_refused(data, tmp_path, caplog):
    cfg = parse(flags(data, tmp_path, PLUGIN, OURS, "--eval-bleu"))
    set_option(cfg, "scoring", {"_name": "chrf"})
    cfg.generation.beam = 2
    assert [each.split()[0] for each in warnings_of(cfg, caplog)] == [
        "--scoring",
        "generation.beam",
    ]
    cfg.common_eval.path = "model.pt"
    with pytest.raises(OptionError, match="use --finetune-from-model"):
        check_run(cfg)


def test_what_would_train_on_wrong_tokens_or_alignments_is_refused(data, tmp_path):
    with pytest.raises(OptionError, match="would spoil the reverse directions"):
        check_run(parse(flags(data, tmp_path, PLUGIN, STOCK, SHARING, "--encoder-langtok tgt")))
    folder = shutil.copytree(data, tmp_path / "data")
    cfg = parse(flags(folder, tmp_path, PLUGIN, STOCK, "--load-alignments"))
    cfg.criterion._name = "label_smoothed_cross_entropy_with_alignment"
    with pytest.raises(OptionError, match="--load-alignments finds none"):
        check_run(cfg)
    (folder / "train.align.en-de.idx").touch()
    with pytest.raises(OptionError, match="doesn't work with language tokens"):
        check_run(cfg)
