"""A finetuning run reports its model's scores first, and their change last."""

import io
import logging
import re
import shutil

import pytest

from tests.support.checkpoints import read_checkpoint
from tests.support.imported import fsdp_mt
from tests.support.runs import OURS, PLUGIN, SAVERS, flags, train

SCORED = """--eval-bleu --eval-bleu-args '{"beam": 1, "max_len_b": 9}'"""
ROW = re.compile(r"^(\w+-\w+|corpus \w+)((?: +[-+]?[\d.]+)+)$", re.MULTILINE)


def tables(command, many=32):
    """The updates, and the rows of each table by its title's first word."""
    from fairseq_plugins.training.monitors import finetuning_gains, per_direction

    handler, logger = logging.StreamHandler(text := io.StringIO()), finetuning_gains.logger
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logger, "handlers", [handler])
        patch.setattr(logger, "isEnabledFor", lambda level: True)
        patch.setattr(per_direction, "MANY", many)
        updates = train(command)
    parts = re.split(r"^(Before|The change) .*", text.getvalue(), flags=re.MULTILINE)[1:]
    return updates, {
        title: {name: list(map(float, cells.split())) for name, cells in ROW.findall(table)}
        for title, table in zip(parts[::2], parts[1::2], strict=True)
    }


@pytest.fixture(scope="module")
def finetune(prepared, ranks, tmp_path_factory):
    model = tmp_path_factory.mktemp("model")
    assert ranks(1).run(tables, flags(prepared, model, PLUGIN, OURS, "--max-update 20"))[0][1] == {}

    def command(folder, *more):
        start = f"--finetune-from-model {model} --dropout 0.2 --max-update 4"
        return flags(prepared, folder, PLUGIN, OURS, start, *more)

    return command, read_checkpoint(model / "checkpoint_best.pt")["extra_state"]["best"]


def test_the_first_validation_changes_nothing_and_survives_a_resume(finetune, ranks, tmp_path):
    command, _ = finetune
    scored = f"{SAVERS} {SCORED}"
    updates, whole = ranks(2).run(tables, command(tmp_path / "a", scored))[0]
    unscored = ranks(2).run(tables, command(tmp_path / "b", SAVERS, "--disable-validation"))[0]
    assert unscored == (updates, {})
    for name, row in whole["The change"].items():
        assert row[::3] == whole["Before"][name]
        changes = [now - before for before, now in zip(row[::3], row[1::3], strict=True)]
        assert row[2::3] == pytest.approx(changes, abs=0.011)
        assert len(row) == 9
        assert row[2]
    assert list(whole["Before"]) == ["en-de", "en-fr"]

    ranks(2).run(tables, command(tmp_path / "c", scored, "--max-update 2"))
    _, resumed = ranks(2).run(tables, command(tmp_path / "c", scored))[0]
    assert resumed == {"The change": whole["The change"]}


@pytest.mark.parametrize("many", [32, 1])
def test_forgetting_shows_and_is_not_the_best_score(many, finetune, ranks, tmp_path):
    command, start = finetune
    ((_, found),) = ranks(1).run(tables, command(tmp_path, "--lr 0.5"), many)
    losses = [row[0] for row in found["Before"].values()]
    assert min(losses) <= start <= max(losses)
    assert all(row[2] > 0 for row in found["The change"].values())
    assert len(found["The change"]) == 2
    assert read_checkpoint(tmp_path / "checkpoint_last.pt")["extra_state"]["best"] > start


def test_two_corpora_of_one_direction_have_a_row_each(finetune, prepared, corpus, ranks, tmp_path):
    data = shutil.copytree(prepared, tmp_path / "data")
    text = f"--train {corpus}/train.en-de --valid {corpus}/test"
    fsdp_mt(f"prepare --add --corpus old --pairs en-de {text} --out {data}")
    more = f"--loader stream --corpus-weights main=1,old=0 {SCORED}"
    ((_, found),) = ranks(1).run(
        tables, finetune[0](tmp_path, more).replace(str(prepared), str(data))
    )
    lengths = {name: len(row) for name, row in found["The change"].items()}
    assert lengths == {"en-de": 9, "en-fr": 9, "corpus main": 3, "corpus old": 3}
    assert found["Before"]["corpus main"] != found["Before"]["corpus old"]
