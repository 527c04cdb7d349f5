"""A pipeline's options, and what is refused before it starts."""

import copy
from unittest import mock

import pytest
import torch
from fairseq import trainer as fairseq_trainer
from omegaconf import OmegaConf

from fairseq_plugins.config.pipeline_options import read_pipeline
from fairseq_plugins.launch import launcher, rank_process
from fairseq_plugins.launch.assembly import StockTrainer
from fairseq_plugins.launch.preflight import check_run
from fairseq_plugins.launch.recipe_runs import compose_recipe
from fsdp_mt.errors import OptionError
from tests.support.commands import REPO
from tests.support.pipelines import PIPELINE, THREE_STAGES
from tests.support.runs import PLUGIN, STOCK, flags, parse
from tests.support.toys import toy_task


@pytest.mark.parametrize("balance", ["4,4,4", "[4,4,4]", "'[4, 4, 4]'"])
def test_hydra_takes_a_list_in_any_spelling(balance):
    overrides = ["task.data=DIR", "common.cpu=true", "distributed_training.pipeline_devices=null"]
    overrides.append(f"distributed_training.pipeline_balance={balance}")
    cfg = compose_recipe(REPO / "recipes" / "pipeline.yaml", overrides)
    cfg.model = {"_name": "fsdp_transformer_tiny"}  # as fairseq-hydra-train passes it on
    OmegaConf.set_struct(cfg, True)
    options = read_pipeline(cfg)
    assert (options.balance, options.numbers) == ([4, 4, 4], [0, 1, 2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--pipeline-balance 3,3", r"\[3, 3\] adds up to 6, but the model has 8 layers"),
        ("--pipeline-balance 8,0", "has an empty stage"),
        ("--pipeline-balance 9,-1", "takes whole numbers"),
        ("--pipeline-devices range(2)", "takes whole numbers"),
        ("--pipeline-balance 4,4 --pipeline-devices 0,1,2", "has 2 stages, but .* has 3"),
        ("--pipeline-devices 0,1,2,3,4,5,6,7,8", "names 9 stages, but the model has 8 layers"),
        ("", "Add --pipeline-devices"),
        ("--pipeline-devices 0,1 --pipeline-chunks -1", "must be at least 1"),
        ("--pipeline-encoder-balance [4]", "Give --pipeline-balance for the whole model"),
        ("--pipeline-devices 0,1 --ddp-backend fully_sharded", "FSDP would gather a layer"),
        ("--pipeline-devices 0,1 --amp", "autocast doesn't reach the stages' threads"),
        ("--pipeline-devices 0,1 --zero-sharding os", "--zero-sharding: it needs fairseq's own"),
        ("--pipeline-devices 0,1 --arch transformer", "can't cut --arch transformer into stages"),
    ],
)
def test_a_pipeline_that_cannot_run_is_refused_before_launch(options, message, data, tmp_path):
    with pytest.raises(OptionError, match=message):
        check_run(parse(flags(data, tmp_path, PIPELINE, options)))


def test_a_criterion_with_parameters_is_refused(data, tmp_path):
    cfg = parse(flags(data, tmp_path, THREE_STAGES))
    model = toy_task().build_model(cfg.model)
    with pytest.raises(OptionError, match="belongs to no stage"):
        fairseq_trainer.Trainer(cfg, toy_task(), model, torch.nn.Linear(1, 1))


def test_fairseqs_own_pipeline_keeps_fairseqs_own_trainer(data, tmp_path):
    arch = "--arch transformer_iwslt_de_en_pipeline_parallel --pipeline-model-parallel"
    cfg = parse(flags(data, tmp_path, PLUGIN, STOCK, arch, "--pipeline-encoder-balance [4]"))
    check_run(cfg)
    built = fairseq_trainer.Trainer(cfg, toy_task(), torch.nn.Linear(1, 1), torch.nn.Identity())
    assert type(built) is StockTrainer
    with pytest.raises(ValueError, match="--pipeline-devices is currently required"):
        launcher.launch_training(cfg, print)  # fairseq's own set-up says that


def ranks_on_gpus(command, gpus, monkeypatch):
    """Each rank's number, world size and devices, as the launcher deals out this many GPUs."""
    found = []

    def start_rank(index, main, cfg, kwargs):
        given = cfg.distributed_training
        numbers = [device.index for device in read_pipeline(cfg).devices("cuda", index)]
        assert index == numbers[-1]
        found.append((given.distributed_rank, given.distributed_world_size, numbers))

    def spawn(function, args, count, join):
        for index in range(count):
            function(index, *copy.deepcopy(args))
        return mock.Mock()

    cfg = parse(command.replace(" --cpu ", " ") + " --optimizer adam")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.multiprocessing, "spawn", spawn)
    monkeypatch.setattr(rank_process.multiprocessing, "set_start_method", mock.Mock())
    monkeypatch.setattr(rank_process, "_stock_distributed_main", start_rank)
    launcher.launch_training(cfg, print)
    return found


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--distributed-world-size 4", [(0, 2, [1, 0, 1]), (1, 2, [3, 2, 3])]),
        ("--distributed-world-size 2", [(0, 1, [1, 0, 1])]),
        (
            "--distributed-world-size 8 --distributed-rank 4 --distributed-init-method file:///x",
            [(2, 4, [1, 0, 1]), (3, 4, [3, 2, 3])],
        ),
    ],
)
def test_the_world_size_counts_gpus_as_in_fairseq(options, expected, data, tmp_path, monkeypatch):
    command = flags(data, tmp_path, PIPELINE, "--pipeline-devices 1,0,1", options)
    assert ranks_on_gpus(command, 4, monkeypatch) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--pipeline-devices 0,4", "needs GPU 4, but this machine has 4"),
        ("--pipeline-devices 0,1,2 --distributed-world-size 4", "Each pipeline takes 3 GPUs"),
        (
            "--pipeline-devices 0,1 --distributed-world-size 4 --distributed-no-spawn "
            "--device-id 2 --distributed-init-method file:///x",
            "3 pipelines need 6 GPUs, but this machine has 4",
        ),
    ],
)
def test_too_few_gpus_are_refused(options, message, data, tmp_path, monkeypatch):
    with pytest.raises((OptionError, SystemExit), match=message):
        ranks_on_gpus(flags(data, tmp_path, PIPELINE, options), 4, monkeypatch)
