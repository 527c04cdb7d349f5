"""Whole runs on CUDA and NCCL. Ranks share a GPU if there are too few, so one is enough."""

import pytest

from tests.support.commands import run
from tests.support.compare import assert_same_bits, assert_same_updates
from tests.support.logs import logged
from tests.support.runs import OURS, PLUGIN, SAVERS, SHARDED, STOCK, flags, train

pytestmark = pytest.mark.gpu


def on_gpu(*args):
    return flags(*args).replace(" --cpu ", " ", 1)


@pytest.fixture(scope="module")
def expected(data, stock, tmp_path_factory):
    return stock(train, flags(data, tmp_path_factory.mktemp("stock"), STOCK, "--update-freq 4"))


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (1, f"{OURS} {SAVERS}"),
        (2, f"{OURS} {SAVERS} --offload-activations"),
        (2, f"{STOCK} {SAVERS} --min-params-to-wrap 0"),
        (2, f"{OURS} --optimizer adam --ddp-backend fully_sharded --no-reshard-after-forward"),
        (2, f"{OURS} --optimizer adam --ddp-backend pytorch_ddp --checkpoint-activations"),
        (1, f"{OURS} --optimizer adam"),
        (1, f"{OURS} --cpu"),
        (1, f"{OURS} --optimizer adam --pipeline-model-parallel --pipeline-devices 0,0"),
    ],
)
def test_a_run_equals_stock_fairseqs_on_the_cpu(size, options, expected, data, ranks, tmp_path):
    command = on_gpu(data, tmp_path, PLUGIN, options, f"--update-freq {4 // size}")
    assert_same_updates(ranks(size, "nccl").run(train, command)[0], expected)


@pytest.mark.parametrize(
    "options",
    [
        f"{SAVERS} --bf16 --store-ema",
        f"{SAVERS} {SHARDED} --fp16 --fp16-init-scale 4 --write-checkpoints-asynchronously",
        f"--ddp-backend fully_sharded --optimizer adam {SHARDED} --decoder-layerdrop 0.3",
    ],
)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(options, data, ranks, tmp_path):
    def leg(name, until):
        more = f"--dropout 0.2 --attention-dropout 0.1 --update-freq 2 --max-update {until}"
        command = on_gpu(data, tmp_path / name, PLUGIN, OURS, options, more, "--deterministic")
        return ranks(2, "nccl").run(train, command)[0]

    assert leg("a", 4) + leg("a", 10) == leg("b", 10)
    assert_same_bits(tmp_path / "a", tmp_path / "b")


def test_a_run_moves_from_gpus_to_cpus_and_back(expected, data, ranks, tmp_path):
    options = (data, tmp_path, PLUGIN, OURS, SAVERS, SHARDED, "--update-freq 2")
    updates = ranks(2, "nccl").run(train, on_gpu(*options, "--max-update 2"))[0]
    updates += ranks(2).run(train, flags(*options, "--max-update 4"))[0]
    updates += ranks(2, "nccl").run(train, on_gpu(*options))[0]
    assert_same_updates(updates, expected)


def test_validation_scores_equal_those_on_the_cpu(prepared, ranks, tmp_path):
    length = "--max-update 60 --max-tokens 300 --lr 0.01 --disable-validation --save-interval 99"
    ranks(1, "nccl").run(train, on_gpu(prepared, tmp_path, PLUGIN, OURS, SAVERS, length))
    scored = f"--finetune-from-model {tmp_path}/checkpoint_last.pt --max-update 1 --lr 1e-30"
    options = (PLUGIN, OURS, SAVERS, scored, "--eval-bleu --no-save")
    gpu = ranks(2, "nccl").run(logged, on_gpu(prepared, tmp_path / "gpu", *options))[0]
    cpu = ranks(1).run(logged, flags(prepared, tmp_path / "cpu", *options))[0]
    assert gpu["valid"][-1]["chrf"] == cpu["valid"][-1]["chrf"] > 0


def test_the_commands_use_the_gpu(prepared, tmp_path):
    length = "optimization.max_update=3 distributed_training.distributed_world_size=1"
    log = run(f"fsdp-mt train multi30k task.data={prepared} {length}", cwd=tmp_path).stdout
    assert "gpu_gb" in log
    assert "en-fr" in run(f"fsdp-mt evaluate checkpoints --data {prepared}", cwd=tmp_path).stdout
