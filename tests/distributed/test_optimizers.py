"""fairseq's optimizers, schedulers and moving average follow their options under FSDP."""

from unittest import mock

import torch

from tests.support.compare import learnt, load, relative_error
from tests.support.runs import OURS, PLUGIN, SAVERS, flags, parse, train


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
