"""`--multirun`, in `fsdp-mt train` and in `fairseq-hydra-train`."""

import torch

from tests.support.commands import run
from tests.support.compare import load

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
