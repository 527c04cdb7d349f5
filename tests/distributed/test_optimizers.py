"""fairseq's optimizers, schedulers and moving average follow their options under FSDP."""

from unittest import mock

import torch

from tests.support.compare import assert_same_updates, learnt, load, relative_error
from tests.support.runs import OURS, PLUGIN, SAVERS, STOCK, flags, parse, train


def test_a_subclass_of_adam_keeps_its_own_step(data, ranks, tmp_path):
    command = flags(data, tmp_path, PLUGIN, OURS, SAVERS, "--optimizer adam --max-update 2")
    ranks(1).run(train_with_an_idle_adam, f"{command} --save-dir {tmp_path}/idle")
    ranks(1).run(train, f"{command} --lr 0")
    assert relative_error(*(learnt(load(f)["model"]) for f in (tmp_path / "idle", tmp_path))) == 0


def train_with_an_idle_adam(command):
    from fairseq import optim
    from fairseq.optim.adam import FairseqAdam

    parse(command)  # loads the plugin, whose entries in the registry must outlast the patch

    class Idle(FairseqAdam):
        def __init__(self, cfg, params):
            super().__init__(cfg, params)
            self.optimizer.step = lambda closure=None: None

    with mock.patch.dict(optim.OPTIMIZER_REGISTRY, adam=Idle):
        train(command)


def average(save_dir):
    return learnt(load(save_dir)["extra_state"]["ema"])


def test_the_average_follows_its_options(data, ranks, tmp_path):
    def run(name, options):
        command = flags(data, tmp_path / name, PLUGIN, OURS, SAVERS, "--store-ema --ema-decay 1")
        ranks(1).run(train, f"{command} --disable-validation {options}")
        return learnt(load(tmp_path / name)["model"]), average(tmp_path / name)

    def assert_same(actual, expected):
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)

    # With a decay of 1, the average stays what it was last set to.
    second, followed = run("second", "--max-update 2 --ema-start-update 9 --ema-update-freq 0")
    assert_same(followed, second)
    assert_same(run("late", "--max-update 3 --ema-start-update 3")[1], second)
    assert_same(run("seldom", "--max-update 3 --ema-decay 0 --ema-update-freq 2")[1], second)

    seed = f"--max-update 1 --ema-seed-model {tmp_path}/second/checkpoint_last.pt"
    assert_same(run("seeded", seed)[1], second)
    third, _ = run("third", "--max-update 3 --ema-decay 0")
    assert relative_error(third, second) > 1e-3
    base = f"--finetune-from-model {tmp_path}/third/checkpoint_last.pt"
    assert_same(run("finetuned", f"{seed} {base}")[1], second)


def test_another_optimizer_and_scheduler_equal_the_stock_ones(data, ranks, stock, tmp_path):
    options = "--optimizer sgd --momentum 0.9 --lr 0.3 --lr-scheduler cosine --warmup-updates 2"
    command = flags(data, tmp_path, STOCK, options, "--max-update 5 --no-save --disable-validation")
    command = command.replace("--adam-eps 1e-6", "")
    actual = ranks(2).run(train, f"{command} {PLUGIN} {SAVERS}")[0]
    assert_same_updates(actual, stock(train, f"{command} --update-freq 2"))


def test_overrides_reach_a_restored_optimizer(data, ranks, tmp_path):
    command = flags(data, tmp_path, PLUGIN, OURS, SAVERS, "--disable-validation --max-update 1")
    ranks(1).run(train, command)
    ranks(1).run(train, f"""{command} --max-update 2 --optimizer-overrides "{{'eps': 0.5}}" """)
    assert load(tmp_path)["last_optimizer_state"]["param_groups"][0]["eps"] == 0.5
