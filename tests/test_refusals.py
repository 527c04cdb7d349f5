"""What can't work is refused before training, with the cause and the remedy."""

import pytest

from fairseq_plugins.config.checks import check_run
from fsdp_mt.errors import OptionError
from tests.commands import REPO, last_line, run
from tests.runs import OURS, PLUGIN, SAVERS, flags, parse, refusal, train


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


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--freeze nothing", "matches no parameter"),
        ("--freeze .", "matches every parameter"),
        ("--adam-betas 0.9", "takes two numbers"),
        ("--lr 1e30 --clip-norm 0", "is not finite"),
        ("--eval-bleu", "has none of valid for en-de, en-fr"),
        ("--best-checkpoint-metric chrf", "needs --eval-bleu"),
        ("--eval-bleu --best-checkpoint-metric bleu_en-de", "Add --maximize-best-checkpoint"),
        ("--eval-bleu --best-checkpoint-metric blue", "Did you mean bleu?"),
        ("--eval-bleu --best-checkpoint-metric chrf_en-it", "is not in the validation log"),
    ],
)
def test_the_checks_that_need_the_model(options, message, data, ranks, tmp_path):
    command = flags(data, tmp_path, PLUGIN, OURS, SAVERS, options)
    assert all(message in each for each in ranks(2).run(refusal, train, command))


def test_all_problems_are_reported_together_without_a_traceback(tmp_path):
    command = flags(tmp_path / "nowhere", tmp_path, PLUGIN, OURS, "--cpu-offload --fp16-adam-stats")
    process = run(f"fairseq-train {command} --distributed-world-size 2", fails=True)
    assert sum(line.startswith("fsdp-mt: ") for line in process.stderr.splitlines()) == 3
    assert "Traceback" not in process.stderr


def test_a_refusal_inside_the_ranks_is_printed_once(data, tmp_path):
    command = flags(data, tmp_path, PLUGIN, OURS, SAVERS, "--encoder-attention-heads 5")
    process = run(f"fairseq-train {command} --distributed-world-size 2", fails=True)
    assert last_line(process).startswith("fsdp-mt: --encoder-embed-dim 16 must be a multiple")
    assert process.stderr.count("fsdp-mt: ") == 1
    assert "Traceback" not in process.stderr


def test_fp16_and_bf16_together(data, tmp_path):
    with pytest.raises(SystemExit, match="exclude each other"):
        parse(flags(data, tmp_path, PLUGIN, OURS, "--fp16 --bf16"))


def test_an_unknown_recipe_gets_the_known_ones():
    process = run("fsdp-mt train huge", fails=True)
    names = ", ".join(sorted(path.stem for path in (REPO / "recipes").glob("*.yaml")))
    assert "pipeline, tiny" in names
    assert process.stderr.startswith(f"fsdp-mt: There is no recipe 'huge'. Choose {names}, or ")
