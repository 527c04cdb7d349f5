"""`--multirun`, in `fsdp-mt train` and in `fairseq-hydra-train`."""

import os
import sys
from pathlib import Path

import pytest
import torch
from hydra.core.hydra_config import HydraConfig

from fairseq_plugins.launch import recipe_runs
from fairseq_plugins.patches import commands
from fsdp_mt.errors import OptionError
from tests.support.commands import REPO, run
from tests.support.compare import load

TINY = REPO / "recipes" / "tiny.yaml"
SHORT = "task.data=data common.cpu=true optimization.max_update=2 dataset.max_tokens=200"


def updates(checkpoint):
    return checkpoint["optimizer_history"][-1]["num_updates"]


def test_runs_in_one_process_leave_nothing_to_each_other(here):
    # The last two differ only in their memory savers, and follow one with a better score.
    run(
        f"fsdp-mt train tiny --multirun {SHORT} lr_scheduler.warmup_updates=1,900 "
        "memory=replicate,offload model.encoder_layers=1 model.decoder_layers=1 model.dropout=0 "
        "common.log_file=log.txt common.tensorboard_logdir=board"
    )
    folders = {path.name[:-9]: path for path in (here / "checkpoints").iterdir()}
    assert len(folders) == 4
    saved = {name: load(folder) for name, folder in folders.items()}
    for name, folder in folders.items():
        assert updates(saved[name]) == 2
        assert (folder / "checkpoint_best.pt").exists()
        assert len(list(here.glob(f"board/{folder.name}/valid/events.*"))) == 1
    logs = [(here / f"log_{folder.name}.txt").read_text() for folder in folders.values()]
    assert [log.count("done training") for log in logs] == [1] * 4
    assert len({log.count("valid on") for log in logs}) == 1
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


@pytest.fixture
def plain_sweep(here, monkeypatch):
    """The save directories of a sweep by `fairseq-hydra-train`, which gives each run a folder."""
    from fairseq_cli import hydra_train

    def note(cfg, main):
        assert os.path.samefile(cfg.task.data, here / "data")
        folders.append(Path(cfg.checkpoint.save_dir).absolute().relative_to(here))

    def sweep(overrides, recipes="tests/fixtures/released_recipes"):
        command = (
            f"fairseq-hydra-train -m --config-dir {REPO / recipes} "
            f"--config-name tiny task.data=data {overrides}"
        )
        monkeypatch.setattr(sys, "argv", command.split())
        hydra_train.cli_main()
        return folders

    folders = []
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)  # which Hydra leaves set
    monkeypatch.setattr(commands, "launch_training", note)
    monkeypatch.setattr("logging.config.dictConfig", lambda config: None)
    return sweep


@pytest.mark.parametrize("save_dir", ["checkpoints", "{here}/all"])
def test_a_recipe_that_lets_hydra_change_folders_finds_its_data(save_dir, here, plain_sweep):
    folders = plain_sweep(f"common.seed=1,2 checkpoint.save_dir={save_dir.format(here=here)}")
    assert len(set(folders)) == 2
    assert {path.parts[0] for path in folders} == {"all" if "all" in save_dir else "multirun"}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("common.seed=1,2 hydra.sweep.dir=out", "out/0/checkpoints out/1/checkpoints"),
        ("common.seed=1,2 checkpoint.save_dir=HERE/${common.seed}", "1 2"),
        ("common.seed=1,2 checkpoint.save_dir='HERE/${hydra:job.num}'", "0 1"),
        ("checkpoint.save_dir=HERE/a,HERE/b", "a b"),
        ("checkpoint.save_dir=1_0,1e1 hydra.sweep.dir=out", "out/0/1_0 out/1/1e1"),
    ],
)
def test_paths_that_a_command_keeps_apart_stay_as_they_are(overrides, expected, here, plain_sweep):
    folders = plain_sweep(overrides.replace("HERE", str(here)), "recipes")
    assert folders == list(map(Path, expected.split()))


@pytest.mark.parametrize(
    "overrides",
    [
        "hydra.sweep.dir=out hydra.sweep.subdir=.",
        "checkpoint.save_dir=every_${common.log_interval}",
    ],
)
def test_paths_that_runs_would_still_share_are_set_apart(overrides, plain_sweep):
    first, second = plain_sweep(f"common.seed=1,2 {overrides}", "recipes")
    assert first.parent == second.parent
    assert (first.name[:6], second.name[:6]) == ("seed-1", "seed-2")


def test_plain_hydras_only_run_keeps_its_save_directory(here, plain_sweep, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    overrides = f"checkpoint.save_dir={here}/run distributed_training.distributed_port=29500"
    assert plain_sweep(f"{overrides} optimization.update_freq=[1,2]") == [Path("run")]


@pytest.mark.parametrize(
    ("variable", "launcher"),
    [("TORCHELASTIC_RUN_ID", "torchrun"), ("SLURM_STEP_NUM_TASKS", "several SLURM tasks")],
)
def test_a_sweep_under_a_launcher_is_refused(variable, launcher, plain_sweep, monkeypatch):
    monkeypatch.setenv(variable, "2")
    overrides = "common.seed=1,2 distributed_training.distributed_port=29500"
    with pytest.raises(OptionError, match=launcher):
        recipe_runs.compose_sweep(TINY, overrides.split())
    with pytest.raises(SystemExit, match=launcher):
        plain_sweep(overrides)
