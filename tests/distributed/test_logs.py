"""Speed, memory and each direction's share and loss, in the log."""

import resource
from unittest import mock

import pytest
import torch.distributed as dist

from tests.support.logs import logged
from tests.support.runs import OURS, PLUGIN, SAVERS, flags

ONE_EPOCH = "--max-epoch 1 --max-update 0 --max-tokens 300 --lr 1e-30 --no-save"


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (3, f"{SAVERS} --update-freq 2"),  # with dummy batches
        (1, "--lang-tok-replacing-bos-eos"),  # which has a collater of its own
        (2, "--criterion label_smoothed_cross_entropy --ignore-prefix-size 1"),
    ],
)
def test_a_directions_loss_is_that_of_training_on_it_alone(size, options, data, ranks, tmp_path):
    command = flags(data, tmp_path, PLUGIN, OURS, ONE_EPOCH, "--sampling-method concat", options)
    mixed = ranks(size).run(logged, command)[0]
    for pair, sentences in {"en-de": 230, "en-fr": 75}.items():
        (alone,) = ranks(1).run(logged, f"{command} --lang-pairs {pair}")
        assert mixed["train"][0][f"share_{pair}"] == round(sentences / 305, 3)
        for tag in ("train", "valid"):  # each rounded to 3 decimals
            assert mixed[tag][0][f"loss_{pair}"] == pytest.approx(alone[tag][0]["loss"], abs=1.1e-3)
    assert abs(mixed["train"][0]["loss_en-de"] - mixed["train"][0]["loss_en-fr"]) > 0.01


def test_shares_follow_the_sampling_and_count_extra_data(data, ranks, tmp_path):
    extra = f"""--extra-data '{{"mined": "{data}"}}' --extra-lang-pairs '{{"mined": "de-en"}}'"""
    options = f"{ONE_EPOCH} --sampling-method uniform {extra} --criterion cross_entropy"
    command = flags(data, tmp_path, PLUGIN, OURS, options).replace("--label-smoothing 0.1", "")
    (row,) = ranks(1).run(logged, command)[0]["train"]
    for pair in ("en-de", "en-fr", "de-en"):
        assert row[f"share_{pair}"] == pytest.approx(1 / 3, abs=0.002)
    losses = [row[f"loss_{pair}"] for pair in ("en-de", "en-fr", "de-en")]
    assert min(losses) < row["loss"] < max(losses)


def count_reductions(command):
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        logged(command)
    return all_reduce.call_count


def test_the_figures_need_no_collective_of_their_own(data, ranks, tmp_path):
    command = flags(data, tmp_path, PLUGIN, OURS, SAVERS, "--no-save --disable-validation")
    short, long = (ranks(2).run(count_reductions, f"{command} --max-update {n}")[0] for n in (1, 4))
    # fairseq sums its logs in two, of numbers and of tensors, and the optimizer takes one.
    assert long - short == 3 * 3


def with_peak_memory(command):
    """The log, if rank 1 had once held 64 GB."""
    usage = mock.Mock(ru_maxrss=2**20 * (64 if dist.get_rank() == 1 else 1))
    with mock.patch.object(resource, "getrusage", return_value=usage):
        return logged(command)


def test_memory_is_the_peak_of_the_fullest_rank(data, ranks, tmp_path):
    command = flags(data, tmp_path, PLUGIN, OURS, SAVERS, "--no-save --max-update 1")
    assert [rows["train"][0]["host_gb"] for rows in ranks(3).run(with_peak_memory, command)] == [
        64
    ] * 3
