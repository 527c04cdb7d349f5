"""`fairseq-validate` gives the losses that training's validation gave."""

import shutil
from unittest import mock

import pytest

from tests.support.runs import OURS, PLUGIN, SHARDED, flags, refusal, train
from tests.support.validation import printed, validate

KEYS = ("loss", "nll_loss", "loss_en-de", "loss_en-fr")


@pytest.fixture(scope="module")
def run(data, ranks, tmp_path_factory):
    """The command for a sharded checkpoint, and what its run's validation has printed."""
    folder = tmp_path_factory.mktemp("validated")
    for name in ("langs.txt", "dict.txt"):
        shutil.copy(data / name, folder)
    options = (
        f"--ddp-backend fully_sharded {SHARDED} --valid-subset valid,train --max-tokens-valid 2000 "
        f"--lang-dict {folder}/langs.txt --fixed-dictionary {folder}/dict.txt"
    )
    command = flags(data, folder, PLUGIN, OURS, options).replace("--langs en,fr,de", "")
    expected = ranks(2).run(printed, train, command)[0]
    for name in ("langs.txt", "dict.txt"):  # the checkpoint must do without them
        (folder / name).unlink()
    return (
        f"{data} {PLUGIN} --cpu --task fsdp_translation --path {folder}/checkpoint_last.pt "
        "--max-tokens 2000 --num-workers 0 --log-format none"
    ), expected


@pytest.mark.parametrize("size", [1, 2])
def test_it_gives_the_losses_of_training_also_if_a_rank_has_no_batch(size, run, ranks):
    command, expected = run
    found = ranks(size).run(printed, validate, f"{command} --valid-subset valid,train")[0]
    for subset, name in (("valid", "valid"), ("train", "valid_on_train")):
        assert [found[subset][key] for key in KEYS] == [expected[name][key] for key in KEYS]
    assert (found["valid"]["bsz"], found["train"]["bsz"]) == (2 * 13, 230 + 75)


@pytest.mark.parametrize("options", ["-s en -t fr", "--lang-pairs en-fr", "-t fr"])
def test_flags_choose_the_directions(options, run):
    command, expected = run
    found = printed(validate, f"{command} {options}")["valid"]
    assert found["loss"] == found["loss_en-fr"] == expected["valid"]["loss_en-fr"]
    assert "loss_en-de" not in found


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--lang-pairs de-fr", "has no binarized valid data for de-fr"),
        ("--lang-pairs en-zh", "has no language 'zh'"),
        ("-s de", "None of en-de, en-fr goes from de"),
        ("--encoder-langtok tgt", "the model was trained with src"),
        ("--target-dict {prepared}/dict.de.txt", "is not the model's dictionary"),
    ],
)
def test_what_it_cannot_validate_is_refused(options, message, run, prepared):
    assert message in refusal(validate, f"{run[0]} {options.format(prepared=prepared)}")


def test_flags_that_it_does_not_read_get_a_warning(run, caplog):
    with mock.patch("fairseq_cli.validate.reset_logging"):
        validate(f"{run[0]} --max-valid-steps 1 --eval-bleu")
    warnings = [r.getMessage().split()[3] for r in caplog.records if r.name.endswith("stored_run")]
    assert warnings == ["--max-valid-steps.", "--eval-bleu."]


@pytest.mark.parametrize("is_another", [True, False])
def test_a_criterion_other_than_the_checkpoints_gets_a_warning(is_another, run, caplog):
    (command, expected), own = run, "fused_label_smoothed_cross_entropy"
    with mock.patch("fairseq_cli.validate.reset_logging"):
        found = printed(validate, f"{command} --criterion {'cross_entropy' if is_another else own}")
    assert found["valid"]["loss"] == expected["valid"]["loss"]
    assert caplog.text.count(f"keeps the criterion of its run, {own}") == is_another
