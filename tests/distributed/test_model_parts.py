"""A task or a criterion that calls the model's parts trains correctly, or is refused by name."""

from unittest import mock

import pytest

from fairseq_plugins.launch.preflight import check_run
from fsdp_mt.errors import OptionError
from tests.support.compare import assert_same_updates
from tests.support.runs import OURS, PLUGIN, SAVERS, flags, parse, refusal, train

BY_PARTS = f"{OURS} --criterion label_smoothed_cross_entropy --max-update 2"


def train_by_parts(command, only_in_validation=False):
    """With a criterion that calls the encoder and then the decoder."""
    from fairseq.criterions.label_smoothed_cross_entropy import (
        LabelSmoothedCrossEntropyCriterion as Criterion,
    )

    class Parts:
        def __init__(self, model):
            self.model = model

        def __getattr__(self, name):
            return getattr(self.model, name)

        def __call__(self, src_tokens, src_lengths, prev_output_tokens):
            return self.decoder(prev_output_tokens, self.encoder(src_tokens))

    def forward(self, model, sample, whole=Criterion.forward):
        return whole(self, model if only_in_validation and self.training else Parts(model), sample)

    with mock.patch.object(Criterion, "forward", forward):
        return train(command)


@pytest.mark.parametrize(
    "task", ["multilingual_translation", "semisupervised_translation", "online_backtranslation"]
)
def test_fairseqs_own_tasks_are_refused_before_launch(task, data, tmp_path):
    cfg = parse(flags(data, tmp_path, PLUGIN, OURS, SAVERS))
    cfg.task._name = task
    with pytest.raises(OptionError, match=f"--task {task} calls .* --ddp-backend fully_sharded"):
        check_run(cfg)


@pytest.mark.parametrize("only_in_validation", [False, True])
def test_any_other_is_refused_at_its_first_call(only_in_validation, data, ranks, tmp_path):
    command = flags(data, tmp_path, PLUGIN, BY_PARTS, SAVERS)
    for said in ranks(2).run(refusal, train_by_parts, command, only_in_validation):
        assert "FsdpTranslationTask or LabelSmoothedCrossEntropyCriterion" in said
        assert "--ddp-backend fully_sharded" in said


@pytest.mark.parametrize(
    "options",
    [
        "--ddp-backend pytorch_ddp",
        "--ddp-backend legacy_ddp",
        "--pipeline-model-parallel --pipeline-devices 0,1",
    ],
)
def test_without_fsdp_it_trains_as_the_whole_model_does(options, data, ranks, tmp_path):
    command = flags(data, tmp_path, PLUGIN, BY_PARTS, "--no-save --disable-validation")
    expected = ranks(1).run(train, f"{command} --update-freq 4")[0]
    for updates in ranks(2).run(train_by_parts, f"{command} --update-freq 2 {options}"):
        assert_same_updates(updates, expected)
