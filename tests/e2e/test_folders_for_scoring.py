"""`fsdp-mt prepare` without `--train`."""

import json

import pytest

from fairseq_plugins.launch.preflight import check_run
from fsdp_mt.errors import FsdpMtError
from tests.support.imported import fsdp_mt, refusal
from tests.support.runs import OURS, PLUGIN, flags, parse, train


@pytest.fixture(scope="module")
def model(prepared, ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    ranks(1).run(train, flags(prepared, folder, PLUGIN, OURS, "--max-update 1"))
    return folder


@pytest.mark.parametrize(
    ("split", "other", "subwords"),
    [("test", "valid", "--model {model}"), ("valid", "test", "--spm {prepared}/spm.model")],
)
def test_one_split_alone_is_scored_but_not_trained_on(
    split, other, subwords, model, prepared, corpus, tmp_path, capsys
):
    data, subwords = tmp_path / "data", subwords.format(model=model, prepared=prepared)
    fsdp_mt(f"prepare --pairs en-de --{split} {corpus}/{split} {subwords} --out {data}")
    for name in (f"{split}.en-de.de.bin", f"raw/{split}.en-de.de"):
        assert (data / name).read_bytes() == (prepared / name).read_bytes()
    capsys.readouterr()
    fsdp_mt(f"evaluate {model} --data {data} --split {split} --beam 1 --json")
    assert list(json.loads(capsys.readouterr().out)) == ["en-de", "mean"]
    advice = f"Use --split {split}, or prepare the data with --{other}."
    assert advice in refusal(f"evaluate {model} --data {data} --split {other}")
    with pytest.raises(FsdpMtError, match=r"has no train(ing)? data"):
        check_run(parse(flags(data, tmp_path / "run", PLUGIN, OURS)))


def test_subwords_and_a_corpus_are_needed(model, corpus, tmp_path):
    command = f"prepare --pairs en-de --out {tmp_path}/data"
    assert "with --model or --spm" in refusal(f"{command} --test {corpus}/test")
    assert "No corpus is given" in refusal(f"{command} --model {model}")
