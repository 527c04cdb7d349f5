"""Checkpoints of fairseq's FusedAdamV1, which has apex's options but counts steps by parameter."""

import functools
from unittest import mock

import pytest
import torch

from tests.support.compare import load
from tests.support.runs import OURS, PLUGIN, SAVERS, flags, train

V1_OPTIONS = {"bias_correction": True, "max_grad_norm": 0.0}


def train_with_v1(command):
    """Its kernel needs a GPU. fairseq's plain Adam keeps the same state, but for these options."""
    construct = torch.optim.Optimizer.__init__

    def construct_v1(self, params, defaults):
        construct(self, params, defaults | V1_OPTIONS)

    with mock.patch.object(torch.optim.Optimizer, "__init__", construct_v1):
        return train(command)


def edit_optimizer(folder, edit):
    state = load(folder)
    edit(state["last_optimizer_state"])
    torch.save(state, folder / "checkpoint_last.pt")


def as_stock_v1(optimizer):
    (group,) = optimizer["param_groups"]
    optimizer["state"] = {n: optimizer["state"][name] for n, name in enumerate(group["params"])}
    group.update(V1_OPTIONS, params=list(optimizer["state"]))


def test_the_step_count_goes_on_over_two_resumes(data, ranks, tmp_path):
    command = flags(data, tmp_path, PLUGIN, OURS, "--optimizer adam --use-old-adam")
    unbroken = ranks(1).run(train, f"{command} --no-save")[0]
    legs = ranks(1).run(train, f"{command} --max-update 2")[0]
    edit_optimizer(tmp_path, as_stock_v1)
    for updates in (4, 6):
        legs += ranks(1).run(train_with_v1, f"{command} --max-update {updates}")[0]
        states = load(tmp_path)["last_optimizer_state"]["state"].values()
        assert {each["step"] for each in states} == {updates}
    assert legs == unbroken


@pytest.mark.parametrize("savers", ["", SAVERS])
def test_moments_in_fp16_are_read_with_their_scales(savers, data, ranks, tmp_path):
    def scale(optimizer, has_scales):
        for state in optimizer["state"].values():
            for key in ("exp_avg", "exp_avg_sq"):
                factor = 1e-8 + state[key].abs().max() / 65504
                halves = (state[key] / factor).half()
                scaled = {key: halves, f"{key}_scale": factor}
                state |= scaled if has_scales else {key: halves.float() * factor}

    command, results = flags(data, tmp_path, PLUGIN, OURS, savers), []
    ranks(2).run(train, f"{command} --max-update 2")
    start = (tmp_path / "checkpoint_last.pt").read_bytes()
    for has_scales in (False, True):
        (tmp_path / "checkpoint_last.pt").write_bytes(start)
        edit_optimizer(tmp_path, functools.partial(scale, has_scales=has_scales))
        results.append(ranks(2).run(train, f"{command} --max-update 4 --no-save")[0])
    assert results[0] == results[1]
