"""Pipelines against the reference's gradients and weights."""

import functools
from unittest import mock

import pytest
import torch

from fsdp_mt.pipeline import replicas
from tests.support.compare import relative_error
from tests.support.pipelines import (
    CHUNKS,
    DEVICES,
    EVERY_LAYER,
    LONG,
    Case,
    gpus,
    pipelined,
    reference,
)

MODES = ("never", "except_last", "always")
# Between them, they cut the 8 layers at every place.
BALANCES = {2: "5,3", 3: "2,2,4", 4: "1,2,4,1"}


@pytest.fixture(scope="module")
def expected(stock):
    return functools.cache(lambda case: stock(reference, case))


def assert_equal_to_reference(actual, expected, tolerance=1e-5):
    errors = [relative_error(*pair) for pair in zip(actual[0], expected[0], strict=True)]
    print(f"largest relative error of a gradient: {max(errors):.1e}")
    assert max(errors) < tolerance
    assert relative_error(actual[1], expected[1]) < tolerance


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("stages", BALANCES)
@pytest.mark.parametrize("device", DEVICES)
def test_batches_that_grow_and_shrink_give_the_references_gradients(device, stages, mode, expected):
    flags = f"--pipeline-balance {BALANCES[stages]} --pipeline-checkpoint {mode}"
    if device == "cuda":
        flags += f" --pipeline-devices {[n % 2 for n in range(stages)]}".replace(", ", ",")
    actual = pipelined(Case(shapes=LONG, device=device), flags)
    assert_equal_to_reference(actual, expected(Case(shapes=LONG)))

    seen, parts = actual[2], [min(rows, CHUNKS) for rows, *_ in LONG]
    replays = {"never": 0, "except_last": sum(parts) - len(parts), "always": sum(parts)}
    assert (seen["stages"], seen["calls"], seen["replays"]) == (stages, sum(parts), replays[mode])
    assert seen["copies"] == {2: 1, 3: 1, 4: 2}[stages]


@pytest.mark.parametrize("mode", ["never", "always"])
@pytest.mark.parametrize(
    ("case", "flags"),
    [
        (Case(accumulation=3, our_criterion=False), ""),
        (Case(marian=True), ""),
        (Case(tied=False), "--checkpoint-activations --offload-activations"),
        (Case(freeze="embed_tokens"), "--checkpoint-activations --recompute-policy selective"),
        (Case(freeze=r"^encoder\.", tied=False), "--optimizer cpu_adam --pipeline-balance 6,2"),
        (Case(freeze=r"^decoder\.", tied=False), "--pipeline-devices 0,1,2,0,1,2,1,0"),
        (Case(layerdrop=0.5, seed=2), ""),
    ],
)
def test_other_options_keep_the_references_gradients(case, flags, mode, expected):
    if case.layerdrop:
        assert {len(case.kept_layers(update, 1)) for update in range(4)} >= {0, 1}
    actual = pipelined(case, f"{EVERY_LAYER} --pipeline-checkpoint {mode} {flags}")
    assert_equal_to_reference(actual, expected(case))


@pytest.mark.parametrize("mode", ["never", "except_last"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpus(4))])
def test_two_pipelines_equal_the_reference(device, mode, expected, ranks):
    case = {"ranks": 2, "accumulation": 2, "missing_batches": 1, "layerdrop": 0.2}
    flags = f"--pipeline-devices 0,1 --pipeline-checkpoint {mode}"
    first, second = ranks(2).run(pipelined, Case(**case, device=device), flags)
    assert_equal_to_reference(first, expected(Case(**case)))
    torch.testing.assert_close(second[:2], first[:2], rtol=0, atol=0)


def averaged_in_small_buckets():
    rank = torch.distributed.get_rank()
    weights = [torch.nn.Parameter(torch.zeros(size)) for size in (3, 9, 2, 2, 1)]
    for weight in weights[:-1]:
        weight.grad = torch.arange(weight.numel()) + 2.0 * rank
    with mock.patch.object(replicas, "_BUCKET", 4):
        replicas.average_gradients([weights], torch.distributed.group.WORLD, torch.device("cpu"))
    return [None if weight.grad is None else weight.grad.tolist() for weight in weights]


def test_gradients_are_averaged_across_buckets(ranks):
    means = [[1, 2, 3], list(range(1, 10)), [1, 2], [1, 2], None]
    assert ranks(2).run(averaged_in_small_buckets) == [means, means]


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", "bfloat16"), ("fp16", "float16")])
@pytest.mark.parametrize("device", DEVICES)
def test_the_stages_compute_in_16_bits(device, precision, dtype, expected):
    case = Case(precision=precision, device=device)
    actual = pipelined(case, "--pipeline-devices 0,1 --pipeline-checkpoint always")
    assert_equal_to_reference(
        actual, expected(Case()), tolerance=5 * torch.finfo(getattr(torch, dtype)).eps
    )
    assert actual[2][f"torch.{dtype}"] == actual[2]["calls"] + actual[2]["replays"] > 0
