"""The table that `fsdp-mt evaluate` prints."""

from fsdp_mt_cli.evaluate import score_table


def row(bleu, **more):
    return {"bleu": bleu, "chrf": 50.0, "copy_bleu": 0.0, "copy_chrf": 9.96, **more}


def test_scores_keep_one_decimal_and_stay_aligned_beside_their_intervals():
    report = {
        "en-de": row(30.04, bleu_ci=10.0, chrf_ci=1.0),
        "de-fr": row(5.0, bleu_ci=0.5, chrf_ci=2.0, zero_shot=True),
        "mean": row(100.0),
    }
    titles, *lines = score_table(report).splitlines()
    assert [" ".join(line.split()) for line in lines] == [
        "en-de 30.0 ± 10.0 50.0 ± 1.0 0.0 10.0",
        "de-fr 5.0 ± 0.5 50.0 ± 2.0 0.0 10.0 zero-shot",
        "mean 100.0 50.0 0.0 10.0",
    ]
    assert {line.index(".") + len(".0") for line in lines} == {titles.index("BLEU") + len("BLEU")}
    assert lines[1].endswith(" zero-shot")
