"""A pipelined trainer: its dropout, its copies of the embedding and its devices."""

from unittest import mock

import pytest
import torch
from fairseq import utils
from fairseq.sequence_generator import SequenceGenerator

from fsdp_mt.distributed import collectives
from fsdp_mt.pipeline.replicas import average_gradients
from tests.support.compare import relative_error
from tests.support.cpu_devices import number_of, place_gradients, strict_devices
from tests.support.pipelines import (
    DEVICES,
    EVERY_LAYER,
    Case,
    batch,
    build_trainer,
    pipeline,
    pipelined,
)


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
        model, placement, update = trainer.model, trainer.strategy.placement, trainer._update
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


def test_the_gradients_of_all_stages_meet_other_ranks_on_one_device():
    devices = []

    def all_reduce(tensor, group):
        devices.append(number_of(tensor))
        return tensor.mul_(4)

    with strict_devices(), mock.patch.object(collectives, "all_reduce", all_reduce):
        stages = [[torch.nn.Parameter(torch.ones(3).to(f"cpu:{n}"))] for n in range(3)]
        for (weight,) in stages:
            weight.grad = weight.detach().clone()
        average_gradients(stages, mock.Mock(size=lambda: 2), torch.device("cpu:2"))
    assert devices == [2, 2, 2]
    assert [weight.grad.tolist() for (weight,) in stages] == [[2, 2, 2]] * 3
