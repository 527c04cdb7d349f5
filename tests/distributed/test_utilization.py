"""`mfu`, whose code runs here on a CPU's matmuls."""

from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.support import mixes, toys
from tests.support.mixes import Mix


def logged_and_counted_flops(mix):
    from fairseq.logging import metrics

    from fairseq_plugins.training.monitors import utilization

    trainer = mixes.build_trainer(mix)
    with mock.patch.object(utilization, "matmul_rate", return_value=0.5):
        (monitor,) = (c for c in trainer.callbacks if isinstance(c, utilization.Utilization))
        monitor.measure(None, count=2)
    sample = toys.collate([[5] * 6] * 3, [[7] * 3] * 3)  # without padding
    with metrics.aggregate() as meters:
        trainer.train_step([sample])  # which only starts the meter's clock
        with FlopCounterMode(display=False) as counter:
            trainer.train_step([sample, sample])
    counts, aten = counter.get_flop_counts()["Global"], torch.ops.aten
    return meters["mfu"].n, counts[aten.mm] + counts[aten.addmm]


@pytest.mark.parametrize("our_model", [True, False])
@pytest.mark.parametrize("freeze", [None, r"fc1\.weight"])
def test_mfu_counts_the_matmuls_with_weights_that_torch_does(freeze, our_model, ranks):
    mix = Mix(ranks=1, our_model=our_model, our_criterion=False, policy=None, freeze=freeze)
    logged, counted = ranks(1).run(logged_and_counted_flops, mix)[0]
    assert logged == counted
