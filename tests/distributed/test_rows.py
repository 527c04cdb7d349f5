"""`--row-width` in pipelines and in whole runs."""

import pytest

from tests.support import pipelines
from tests.support.compare import assert_same_updates, relative_error
from tests.support.logs import logged
from tests.support.runs import OURS, PLUGIN, SAVERS, STOCK, flags, refusal, train


def test_a_pipeline_takes_rows(stock):
    case = pipelines.Case()
    options = "--pipeline-balance 3,2,3 --row-width 32 --max-tokens 128"
    actual = pipelines.pipelined(case, options)[0]
    assert max(map(relative_error, actual, stock(pipelines.reference, case)[0])) < 1e-5


@pytest.mark.parametrize(
    "options",
    ["--report-accuracy --ignore-prefix-size 1", "--left-pad-target True"],
)
def test_a_run_in_rows_logs_what_a_padded_one_does_and_its_fill(options, data, ranks, tmp_path):
    command = flags(data, tmp_path, PLUGIN, OURS, SAVERS, "--no-save --max-update 3", options)
    padded, in_rows = (ranks(1).run(logged, f"{command} --row-width {n}")[0] for n in (0, 32))
    assert_same_updates(in_rows["updates"], padded["updates"])
    for tag in ("train", "valid"):
        for key in ("loss_en-de", "loss_en-fr", "accuracy"):
            assert in_rows[tag][0].get(key) == pytest.approx(padded[tag][0].get(key), abs=1.1e-3)
    assert padded["train"][0]["fill"] == 1
    # Each sentence has as many tokens as its translation, and 90 tokens get 4 rows.
    tokens = sum(update["wpb"] for update in padded["updates"])
    assert in_rows["train"][0]["fill"] == round(tokens / (3 * 4 * 32), 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (f"{STOCK} --row-width 8", "--row-width needs layers that keep a row's sentences apart"),
        (f"{OURS} --row-width -1", "--row-width must be at least 1"),
        (f"{OURS} --optimizer adam --amp --deterministic", "--deterministic can't be combined"),
    ],
)
def test_what_cannot_work_is_refused(options, message, data, ranks, tmp_path):
    assert message in ranks(1).run(refusal, train, flags(data, tmp_path, PLUGIN, options))[0]
