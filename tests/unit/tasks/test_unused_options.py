"""An option that fairseq would ignore is refused or warned of, by name."""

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
