"""Pipelines against the reference, and what their stages check."""

import functools
import gc
import itertools
import random
import threading
import time
import weakref
from unittest import mock

import pytest
import torch
from fairseq import utils
from fairseq.sequence_generator import SequenceGenerator

from fsdp_mt.errors import PipelineError
from fsdp_mt.pipeline import replicas
from fsdp_mt.pipeline.balance import balance_by_cost
from fsdp_mt.pipeline.pipe import CheckedPipe, Spec, Stage
from tests.compare import relative_error
from tests.cpu_devices import number_of, place_gradients, strict_devices
from tests.mixes import toy_task
from tests.pipelines import CHUNKS, LONG, Case, batch, build_trainer, pipelined, reference

MODES = ("never", "except_last", "always")
# Between them, they cut the 8 layers at every place.
BALANCES = {2: "5,3", 3: "2,2,4", 4: "1,2,4,1"}
EVERY_LAYER = "--pipeline-balance 1,1,1,1,1,1,1,1"


def gpus(count):
    has_too_few = 0 < torch.cuda.device_count() < count
    return [pytest.mark.gpu, pytest.mark.skipif(has_too_few, reason=f"needs {count} GPUs")]


DEVICES = ["cpu", pytest.param("cuda", marks=gpus(2))]


@pytest.fixture(scope="module")
def expected(stock):
    return functools.cache(lambda case: stock(reference, case))


def assert_equal_to_reference(actual, expected, tolerance=1e-5):
    errors = [relative_error(*pair) for pair in zip(actual[0], expected[0], strict=True)]
    print(f"largest relative error of a gradient: {max(errors):.1e}")
    assert max(errors) < tolerance
    assert relative_error(actual[1], expected[1]) < tolerance


def pipeline(flags="--pipeline-balance 3,3,2", **case):
    return build_trainer(Case(**case), f"--pipeline-model-parallel {flags}")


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
        replicas.average_gradients([weights], torch.distributed.group.WORLD)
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


@pytest.mark.parametrize("device", DEVICES)
def test_a_replay_draws_the_dropout_masks_of_the_first_pass(device):
    def gradients(flags, dropout=0.3):
        stages = "--pipeline-balance 2,2,2,2 --pipeline-devices 0,1,0,1"
        return pipelined(Case(dropout=dropout, device=device), f"{stages} {flags}")[0]

    kept = gradients("")
    assert relative_error(gradients("", dropout=0)[0], kept[0]) > 0.1
    for flags in (
        "--pipeline-checkpoint always",
        "--pipeline-checkpoint except_last --checkpoint-activations",
    ):
        assert max(map(relative_error, gradients(flags), kept)) < 1e-5


@pytest.mark.parametrize("device", DEVICES[1:])
def test_each_gpu_draws_its_own_dropout_masks(device):
    pipeline("--pipeline-devices 0,1", device=device)._seed(0)
    assert not torch.equal(*(torch.rand(9, device=gpu).cpu() for gpu in ("cuda:0", "cuda:1")))


def test_each_stage_has_its_own_copy_of_the_embedding_but_the_model_has_one():
    trainer, plain = pipeline(EVERY_LAYER), build_trainer(Case(), "")
    trainer.train_step([batch(0, 5, 6, 7)])
    model = trainer.get_model()
    users = (
        model.encoder.embed_tokens,
        model.decoder.embed_tokens,
        model.decoder.output_projection,
    )
    assert len({module.weight.data_ptr() for module in users}) == 3
    assert all(torch.equal(module.weight, users[0].weight) for module in users)
    assert not torch.equal(users[0].weight, plain.model.encoder.embed_tokens.weight)

    assert list(model.state_dict()) == list(plain.model.state_dict())
    state = trainer.state_dict()
    assert (
        state["model"]["decoder.output_projection.weight"].data_ptr() == users[0].weight.data_ptr()
    )
    moments = [name for name in state["last_optimizer_state"]["state"] if "layer" not in name]
    assert moments == ["encoder.embed_tokens.weight"]


def test_an_update_that_is_dropped_leaves_no_gradient_on_a_copy():
    def run_out_of_memory(grad):
        raise torch.OutOfMemoryError("out of memory")

    trainer, untroubled = pipeline(), pipeline()
    hook = trainer.model.encoder.layers[0].fc1.weight.register_hook(run_out_of_memory)
    assert trainer.train_step([batch(0, 5, 6, 7)]) is None
    hook.remove()
    for each in (trainer, untroubled):
        each.train_step([batch(1, 5, 6, 7)])
    torch.testing.assert_close(
        *(list(t.model.parameters()) for t in (trainer, untroubled)), rtol=0, atol=0
    )


def stack_on_the_last_device(norms):
    """What fairseq does with the gradients' norms when there are GPUs."""
    return torch.tensor(list(map(float, norms))).to("cpu:7")


def translations(trainer, sample):
    search = SequenceGenerator([trainer.get_model()], trainer.task.target_dictionary, 3, 1, 2)
    with torch.no_grad():
        found = search.generate([], sample)
    return [
        (best["tokens"].tolist(), pytest.approx(best["score"].item(), rel=1e-4))
        for best, *_ in found
    ]


@pytest.mark.parametrize("device", DEVICES)
def test_a_pipelined_model_translates_as_a_plain_one(device):
    trainers = pipeline("--pipeline-devices 0,1", device=device), build_trainer(Case(), "")
    for trainer in trainers:
        trainer.train_step([batch(0, 5, 6, 7)])
    actual, plain = (translations(t, t._prepare_sample(batch(1, 6, 5, 2))[0]) for t in trainers)
    assert [(tokens, score.expected) for tokens, score in actual] == plain


@pytest.mark.parametrize(
    "flags",
    [
        "--pipeline-checkpoint always --layernorm-embedding --decoder-output-dim 8 "
        "--no-share-all-embeddings",
        "--bf16 --encoder-learned-pos --decoder-learned-pos --store-ema",
        "--no-encoder-normalize-before --no-decoder-normalize-before",
    ],
)
def test_no_operation_mixes_the_tensors_of_two_devices(flags):
    with strict_devices():
        trainer = pipeline(f"{EVERY_LAYER} --clip-norm 0.01 {flags}")
        model, placement, update = trainer.model, trainer.placement, trainer._update
        assert [number_of(layer.fc1.weight) for layer in model.decoder.layers] == [5, 6]
        with pytest.raises(AssertionError, match=r"mixes the devices \[0, 7\]"):
            model.encoder.embed_tokens.weight.sum() + model.decoder.output_projection.weight.sum()

        def update_with_placed_gradients(*args):
            place_gradients([*model.parameters(), *(tie.copy for tie in placement.ties)])
            return update(*args)

        trainer._update = update_with_placed_gradients
        sample = utils.apply_to_sample(lambda tensor: tensor.to("cpu:7"), batch(0, 5, 6, 7))
        with mock.patch.object(torch, "stack", stack_on_the_last_device):
            trainer.train_step([sample])
        assert trainer.get_num_updates() == 1
        trainer.valid_step(sample)
        model.decoder.need_attn = True
        assert len(translations(trainer, sample)) == 5


@pytest.mark.parametrize(
    ("damage", "found"),
    [
        (lambda x: x[:-1], r"\(1, 5, 16\) in torch.float32"),
        (lambda x: x.bfloat16(), r"\(1, 6, 16\) in torch.bfloat16"),
    ],
)
def test_a_wrong_tensor_is_named_with_its_stage_and_micro_batch(damage, found):
    trainer, calls = pipeline("--pipeline-balance 2,1,5"), itertools.count()
    trainer.model.encoder.layers[1].register_forward_hook(
        lambda module, args, x: damage(x) if next(calls) == 2 else x
    )
    message = (
        rf"In micro-batch 2, stage 1 \(cpu:1\) made source of shape {found}, but it must have "
        r"shape \(1, 6, 16\) in torch.float32"
    )
    with pytest.raises(PipelineError, match=message):
        trainer.train_step([batch(0, 5, 6, 7)])


def test_a_tensor_that_is_cut_on_its_way_is_caught():
    def cut(part, *streams):
        part[0] = part[0][:, :2262]

    trainer = pipeline("--pipeline-balance 1,7")
    message = r"micro-batch 0, stage 1 \(cpu:1\) was given source of shape \(1, 2262, 16\)"
    with (
        mock.patch("fairscale.nn.pipe.pipeline.copy", cut),
        pytest.raises(PipelineError, match=message),
    ):
        trainer.train_step([batch(0, 1, 2361, 3)])


def test_autocast_and_ragged_batches_are_refused():
    model, inputs = pipeline().model, batch(0, 5, 6, 7)["net_input"]
    with torch.autocast("cpu"), pytest.raises(PipelineError, match="Autocast doesn't reach"):
        model(**inputs)
    with pytest.raises(PipelineError, match="'source_tokens': 4, 'target_tokens': 5"):
        model(**inputs | {"src_tokens": inputs["src_tokens"][1:]})


def test_cpu_stages_take_turns_on_one_thread():
    """Only so can they share the CPU's generator, and still be replayed."""
    trainer, threads = pipeline(EVERY_LAYER), set()
    for layer in (*trainer.model.encoder.layers, *trainer.model.decoder.layers):
        layer.register_forward_hook(lambda *_: threads.add(threading.current_thread()))
    trainer.train_step([batch(0, 5, 6, 7)])
    assert len(threads) == 1
    assert threading.current_thread() not in threads


def test_a_pipe_waits_until_its_thread_has_freed_the_last_batch():
    """A thread that is still freeing tensors when Python exits aborts the process."""
    threads, specs = [], {"x": Spec(("rows",), torch.float32)}

    def double(tensors):
        threads.append(threading.current_thread())
        doubled = 2 * tensors["x"]
        weakref.finalize(doubled, time.sleep, 0.5)
        return {"x": doubled}

    pipe = CheckedPipe(specs, [Stage(double, specs, torch.device("cpu"))], 1, "never")
    pipe({"x": torch.ones(3)})
    del pipe
    gc.collect()
    assert [thread.is_alive() for thread in threads] == [False]


def test_the_chosen_balance_has_the_cheapest_costliest_stage():
    rng = random.Random(0)
    for _ in range(200):
        costs = [rng.choice([0, 1, 3, 4, 20]) for _ in range(rng.randint(1, 9))]
        stages = rng.randint(1, len(costs))

        def costliest(cuts, costs=costs):
            return max(sum(costs[a:b]) for a, b in itertools.pairwise([0, *cuts, len(costs)]))

        balance = balance_by_cost(costs, stages)
        assert (len(balance), sum(balance)) == (stages, len(costs))
        assert min(balance) > 0
        best = min(map(costliest, itertools.combinations(range(1, len(costs)), stages - 1)))
        assert costliest(list(itertools.accumulate(balance))[:-1]) == best


@pytest.mark.parametrize(("vocabulary", "balance"), [(31, [3, 3, 2]), (3000, [4, 3, 1])])
def test_the_balance_counts_the_embeddings_and_the_output_layer(vocabulary, balance, caplog):
    with (
        mock.patch("tests.mixes.toy_task", return_value=toy_task(vocabulary)),
        caplog.at_level("INFO"),
    ):
        pipeline("--pipeline-devices 0,1,2")
    assert f"3 stages on cpu:0, cpu:1, cpu:2: balance {balance}" in caplog.text
