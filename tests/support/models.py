"""Small models and packed batches. The top of this module must not import the plugin."""

import torch

from tests.support.runs import PLUGIN, SMALL, parse_flags
from tests.support.toys import toy_task

PRE_NORM = "--encoder-normalize-before --decoder-normalize-before"
POST_NORM = "--no-encoder-normalize-before --no-decoder-normalize-before"


def build(options, vocabulary=31):
    args = parse_flags(f"nowhere {SMALL} --dropout 0 {options}")
    task = toy_task(vocabulary)
    torch.manual_seed(0)
    return task.build_model(args), task.build_criterion(args)


def ours(options="", vocabulary=31):
    components = "--arch fsdp_transformer --criterion fused_label_smoothed_cross_entropy"
    return build(f"{PLUGIN} {components} {options}", vocabulary)


def packed(sample, rows=None):
    """The sample as the trainer hands it to the task."""
    from fairseq_plugins.training.uploading import Packer, upload

    cpu = torch.device("cpu")
    return upload(Packer(1, cpu, rows)(sample), cpu, torch.float32)[0]
