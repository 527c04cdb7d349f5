"""`--valid-subset train`."""

from unittest import mock

import pytest

from fairseq_plugins.launch.preflight import check_run
from fsdp_mt.errors import OptionError
from tests.support.runs import OURS, PLUGIN, flags, parse, train


def updates_and_validated_sentences(command):
    from fairseq.tasks import FairseqTask

    sizes, step = [], FairseqTask.valid_step

    def record(task, sample, *args):
        sizes.append(sample["nsentences"])
        return step(task, sample, *args)

    with mock.patch.object(FairseqTask, "valid_step", record):
        return train(command), sum(sizes)


@pytest.mark.parametrize("more", ["", "--combine-val"])
def test_it_has_each_sentence_once_and_leaves_training_as_it_was(more, data, ranks, tmp_path):
    extra = f"""--extra-data '{{"bt": "{data}"}}' --extra-lang-pairs '{{"bt": "fr-en"}}'"""
    command = flags(data, tmp_path, PLUGIN, OURS, extra, "--no-save --max-tokens 1500")
    expected = ranks(1).run(train, f"{command} --disable-validation")[0]
    often = f"--valid-subset train,valid --validate-interval-updates 1 {more}"
    updates, sentences = ranks(1).run(updates_and_validated_sentences, f"{command} {often}")[0]
    assert updates == expected
    assert sentences == 6 * (230 + 75 + 75 + 2 * 13)


def test_with_bleu_it_is_refused(data, tmp_path):
    with pytest.raises(OptionError, match="no raw training text"):
        check_run(parse(flags(data, tmp_path, PLUGIN, OURS, "--eval-bleu --valid-subset train")))
