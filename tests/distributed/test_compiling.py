"""`--compile-layers`. One case goes through Inductor, which takes a minute to compile for a CPU."""

import functools
from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.support import mixes, toys
from tests.support.compare import relative_error
from tests.support.equivalence import BOUNDS
from tests.support.mixes import GRAPHED, Mix
from tests.support.runs import OURS, PLUGIN, SAVERS, flags, refusal, train

COMPILED = Mix(ranks=1, compiled=True, row_width=16, our_adam=False)


def compiled_run(mix, backend, updates=mixes.UPDATES):
    """Each update's gradients, and the number of graphs that had been compiled by its end."""
    from torch._dynamo.testing import CompileCounterWithBackend

    from fsdp_mt.nn.compiled import compiled

    torch.compiler.reset()
    compiled.cache_clear()
    counter, counts = CompileCounterWithBackend(backend), []
    trainer = mixes.build_trainer(mix)
    gradients = mixes.gradients_at_each_step(trainer)
    with mock.patch.object(torch, "compile", functools.partial(torch.compile, backend=counter)):
        for update in range(updates):
            trainer.train_step(mixes.local_batches(mix, update))
            trainer.valid_step(toys.batch(update))
            counts.append(counter.frame_count)
    compiled.cache_clear()
    return gradients, counts


@pytest.mark.parametrize(
    ("backend", "more"),
    [
        ("inductor", {}),
        ("aot_eager", {"ranks": 2, "longest": 20, "seed": 1, "offload_weights": True}),
        ("aot_eager", GRAPHED | {"precision": "bf16", "policy": "every:2"}),
        pytest.param(
            "inductor",
            GRAPHED | {"device": "cuda"},
            marks=[pytest.mark.gpu, pytest.mark.essential],
        ),
    ],
)
def test_each_kind_compiles_once_and_equals_the_reference(backend, more, ranks, stock):
    mix = replace(COMPILED, **more)
    if backend == "inductor":  # on a slow machine, a rank that compiles would be taken for hung
        gradients, counts = compiled_run(mix, backend, 20)
    else:
        gradients, counts = ranks(mix.ranks).run(compiled_run, mix, backend, 20)[0]
    assert set(counts[2:]) == {3}, "the two kinds of layer, and the loss"
    errors = map(relative_error, gradients, stock(mixes.reference, mix)[0])
    assert max(errors) < BOUNDS[mix.precision]


@pytest.mark.parametrize(
    ("backend", "device"),
    [("aot_eager", "cpu"), pytest.param("inductor", "cuda", marks=pytest.mark.gpu)],
)
def test_with_dropout_recomputation_changes_no_gradient(backend, device, ranks):
    mix = replace(COMPILED, dropout=0.3, device=device)
    replayed, kept = (
        ranks(1).run(compiled_run, replace(mix, policy=policy), backend)[0][0]
        for policy in ("all", None)
    )
    torch.testing.assert_close(replayed, kept, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (f"{SAVERS} --recompute-policy selective", "hides the matmuls"),
        ("--optimizer adam --pipeline-model-parallel --pipeline-balance 4,4", "needs one shape"),
    ],
)
def test_what_cannot_be_compiled_is_refused(options, message, data, ranks, tmp_path):
    command = flags(data, tmp_path, PLUGIN, OURS, options, "--compile-layers")
    assert message in ranks(1).run(refusal, train, command)[0]
