"""What can't work with the model is refused before training, with the cause and the remedy."""

import pytest

from tests.support.runs import OURS, PLUGIN, SAVERS, flags, refusal, train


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
