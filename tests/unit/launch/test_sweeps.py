"""The runs of a sweep: their names and folders, and which of them are trained."""

import logging
import os
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
from fairseq.logging import progress_bar

from fairseq_plugins.launch import recipe_runs, signals, sweeps
from fairseq_plugins.launch.sweeps import run_name
from fsdp_mt.errors import OptionError
from fsdp_mt.sharding.runtime import trace
from tests.support.commands import REPO

TINY = REPO / "recipes" / "tiny.yaml"
SHORT = "task.data=data common.cpu=true optimization.max_update=2 dataset.max_tokens=200"


def test_a_run_ends_its_trace_and_its_weights_and_biases_run(monkeypatch):
    monkeypatch.setattr(progress_bar, "wandb", wandb := mock.Mock())
    monkeypatch.setattr(trace, "level", logging.NOTSET)
    with sweeps.one_of_several():
        trace.setLevel(logging.DEBUG)
    assert trace.level == logging.NOTSET
    wandb.finish.assert_called_once_with()


@pytest.mark.slow
def test_the_same_command_trains_only_the_runs_that_have_not_ended(here, monkeypatch):
    trained = []
    monkeypatch.setattr(recipe_runs, "train", lambda cfg: trained.append(cfg.common.seed))
    more = ["checkpoint.patience=3", "common.seed=range(1,6)"]
    runs = recipe_runs.compose_sweep(TINY, [*SHORT.split(), *more])
    paths = [Path(cfg.checkpoint.save_dir, "checkpoint_last.pt") for cfg in runs]
    for path, (done, waited) in zip(paths, [(2, 0), (1, 3), (1, 2), (2, 0)], strict=False):
        path.parent.mkdir(parents=True)
        state = {"model": {}, "optimizer_history": [{"num_updates": done}]}
        torch.save(state | {"extra_state": {"patience": {"num_runs": waited}}}, path)
    os.truncate(paths[3], 100)
    recipe_runs.train_sweep(runs)
    assert trained == [3, 4, 5]


def test_checkpoints_that_a_sweep_passes_over_are_named(here, caplog):
    (here / "checkpoints").mkdir()
    (here / "checkpoints" / "checkpoint_last.pt").touch()
    recipe_runs.compose_sweep(TINY, [])
    assert "doesn't resume the checkpoints in checkpoints itself" in caplog.text


def test_a_run_keeps_its_name_among_other_choices_and_shares_it_with_no_other():
    def name(overrides, sweep, recipe="tiny"):
        return run_name(recipe, overrides.split(), sweep.split())

    first = name("a.lr=[0.1] b=/x", "a.lr=[0.1],[0.2] b=/x")
    assert first.startswith("lr-0.1_")
    assert first == name("b=/x a.lr=[0.1]", "b=/x a.lr=[0.3],[0.1],[0.2]")
    assert first != name("a.lr=[0.1] b=/y", "a.lr=[0.1],[0.2] b=/y")
    assert first != name("a.lr=[0.1] b=/x", "a.lr=[0.1],[0.2] b=/x", "other")
    assert name("b=../x", "b=../x,..:x") != name("b=..:x", "b=../x,..:x")
    assert "/" not in name("b=../x", "b=../x,y")
    assert len(name(f"b={'é' * 300}{'x' * 300}", "b=y,z").encode()) < 255


def test_quoted_commas_stay_in_the_value_and_a_signal_ends_the_sweep(here, monkeypatch):
    def train(cfg):
        trained.append(cfg)
        with signals.caught():
            if len(trained) == 2:
                signal.raise_signal(signal.SIGUSR1)

    trained = []
    monkeypatch.setattr(recipe_runs, "train", train)
    overrides = ["task.data=data", "task.lang_pairs='en-de,en-fr'", "common.seed=range(1,4)"]
    with pytest.raises(SystemExit) as end:
        recipe_runs.train_sweep(recipe_runs.compose_sweep(TINY, [*overrides, "common.cpu=true"]))
    assert end.value.code == 0
    assert [cfg.common.seed for cfg in trained] == [1, 2]
    assert {cfg.task.lang_pairs for cfg in trained} == {"en-de,en-fr"}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("fsdp.recompute_policy=all,some", "can't be 'some'"),
        ("common.seed=interval(1,2)", "List the values"),
        ("common.seed=range(1,1)", "List the values"),
    ],
)
def test_a_bad_sweep_is_refused_before_its_first_run(override, message, here):
    with pytest.raises(OptionError, match=message):
        recipe_runs.train_sweep(recipe_runs.compose_sweep(TINY, [*SHORT.split(), override]))
    assert not (here / "checkpoints").exists()
