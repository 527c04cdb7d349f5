"""What can't work is refused before launch, with the cause and the remedy."""

import sys

import pytest

from fairseq_plugins.launch.preflight import check_run
from fsdp_mt.errors import OptionError
from tests.support.runs import OURS, PLUGIN, SAVERS, flags, parse


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--fp16-adam-stats", "would round Adam's moments"),
        ("--ddp-backend legacy_ddp", "needs --ddp-backend fully_sharded"),
        ("--memory-efficient-fp16", "give up the fp32 weights"),
        ("--zero-sharding os", "--zero-sharding can't be combined"),
        ("--amp", "--amp can't be combined"),
        (f"--finetune-from-model {__file__} --reset-meters", "Drop --reset-meters"),
        (f"--save-dir {__file__}/inside", "is a file, or lies in one"),
        ("--recompute-policy every:0", "Use all, every:N or selective"),
        ("--freeze (", "not a regular expression"),
        ("--fsdp-timeout 0", "must be above 0"),
        ("--shard-group-size 0", "must be at least 1"),
        ("--shard-group-size 1 --ddp-backend legacy_ddp", "groups FSDP's ranks, so it needs"),
        ("--lang-pairs en-de,en-it", "has no train data for en-it"),
        ("--valid-subset dev", "has no dev data for en-de, en-fr"),
        ("--lang-dict nowhere.txt", "--lang-dict nowhere.txt does not exist"),
        ("--restore-file nowhere.pt", "--restore-file nowhere.pt does not exist"),
        ("--finetune-from-model nowhere.pt", "--finetune-from-model nowhere.pt does not exist"),
    ],
)
def test_the_checks_before_launch(options, message, data, tmp_path):
    with pytest.raises(OptionError, match=message):
        check_run(parse(flags(data, tmp_path, PLUGIN, OURS, SAVERS, options)))


def test_fp16_and_bf16_together(data, tmp_path):
    with pytest.raises(SystemExit, match="exclude each other"):
        parse(flags(data, tmp_path, PLUGIN, OURS, "--fp16 --bf16"))


@pytest.mark.parametrize("feature", ["--amp", "--zero-sharding os", "--model-parallel-size 2", ""])
def test_a_run_on_fairseqs_own_trainer_is_told_what_it_lacks(feature, data, tmp_path, caplog):
    check_run(parse(flags(data, tmp_path, PLUGIN, OURS, feature)))
    for lack in ("Ctrl-C and SIGTERM end the run without saving", "a diverged", "may hold NaN"):
        assert (lack in caplog.text) == bool(feature)


def test_fairseqs_own_trainer_cannot_write_in_the_background(data, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "iopath", None)  # as if it were not installed
    with pytest.raises(OptionError, match="--write-checkpoints-asynchronously needs iopath"):
        check_run(parse(flags(data, tmp_path, PLUGIN, OURS, "--amp --save-async")))
