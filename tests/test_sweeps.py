"""`--multirun`, in `fsdp-mt train` and in `fairseq-hydra-train`."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from hydra.core.hydra_config import HydraConfig

from fairseq_plugins import recipes
from fairseq_plugins.training import launch, signals
from fairseq_plugins.training.sweeps import run_name
from fsdp_mt.errors import OptionError
from tests.commands import REPO, run
from tests.compare import load

TINY = REPO / "recipes" / "tiny.yaml"
SHORT = "task.data=data common.cpu=true optimization.max_update=2 dataset.max_tokens=200"


@pytest.fixture
def here(prepared, tmp_path, monkeypatch):
    (tmp_path / "data").symlink_to(prepared)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def updates(checkpoint):
    return checkpoint["optimizer_history"][-1]["num_updates"]


def test_runs_in_one_process_leave_nothing_to_each_other(here):
    # The last two differ only in their memory savers, and follow one with a better score.
    run(
        f"fsdp-mt train tiny --multirun {SHORT} lr_scheduler.warmup_updates=1,900 "
        "memory=replicate,offload model.encoder_layers=1 model.decoder_layers=1 model.dropout=0 "
        "common.log_file=log.txt"
    )
    folders = {path.name[:-9]: path for path in (here / "checkpoints").iterdir()}
    assert len(folders) == 4
    saved = {name: load(folder) for name, folder in folders.items()}
    for name, folder in folders.items():
        assert updates(saved[name]) == 2
        assert (folder / "checkpoint_best.pt").exists()
        assert (here / f"log_{folder.name}.txt").read_text().count("done training") == 1
    plain, offloaded = (saved[f"warmup_updates-900_memory-{m}"] for m in ("replicate", "offload"))
    assert (
        plain["extra_state"]["best"]
        > saved["warmup_updates-1_memory-offload"]["extra_state"]["best"]
    )
    weights = [
        {key: value for key, value in each["model"].items() if key.endswith(("weight", "bias"))}
        for each in (offloaded, plain)
    ]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5)


def test_plain_hydra_sweeps_with_spawned_ranks(here):
    run(
        f"fairseq-hydra-train --multirun --config-name tiny {SHORT} memory=shard "
        "distributed_training.distributed_world_size=2,1 checkpoint.save_dir=runs"
    )
    folders = sorted((here / "runs").iterdir())
    for size, folder in zip((1, 2), folders, strict=True):
        saved = load(folder)
        assert folder.name.startswith(f"distributed_world_size-{size}_")
        assert saved["cfg"]["distributed_training"]["distributed_world_size"] == size
        assert updates(saved) == 2


@pytest.mark.parametrize("save_dir", ["checkpoints", "{here}/all"])
def test_a_recipe_that_lets_hydra_change_folders_finds_its_data(save_dir, here, monkeypatch):
    from fairseq_cli import hydra_train

    def note(cfg, main):
        assert os.path.samefile(cfg.task.data, here / "data")
        folders.append(Path(cfg.checkpoint.save_dir).absolute().relative_to(here))

    folders = []
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)  # which Hydra leaves set
    monkeypatch.setattr(launch, "launch_training", note)
    monkeypatch.setattr("logging.config.dictConfig", lambda config: None)
    command = (
        f"fairseq-hydra-train -m --config-dir {REPO}/tests/fixtures/released_recipes --config-name "
        f"tiny task.data=data common.seed=1,2 checkpoint.save_dir={save_dir.format(here=here)}"
    )
    monkeypatch.setattr(sys, "argv", command.split())
    hydra_train.cli_main()
    assert len(set(folders)) == 2
    assert {path.parts[0] for path in folders} == {"all" if "all" in save_dir else "multirun"}


def test_a_run_has_the_same_name_in_any_sweep_and_shares_it_with_no_other():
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
    monkeypatch.setattr(recipes, "train", train)
    overrides = ["task.data=data", "task.lang_pairs='en-de,en-fr'", "common.seed=range(1,4)"]
    with pytest.raises(SystemExit) as end:
        recipes.train_sweep(recipes.compose_sweep(TINY, [*overrides, "common.cpu=true"]))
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
        recipes.train_sweep(recipes.compose_sweep(TINY, [*SHORT.split(), override]))
    assert not (here / "checkpoints").exists()


def test_a_sweep_under_torchrun_is_refused(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    with pytest.raises(OptionError, match="torchrun"):
        recipes.compose_sweep(TINY, ["common.seed=1,2"])
