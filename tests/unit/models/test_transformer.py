"""`fsdp_transformer`: incremental decoding, joined projections and refused options."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fsdp_mt.errors import OptionError
from fsdp_mt.nn.packing import Packing
from tests.support.models import ours, packed
from tests.support.toys import batch


@pytest.mark.parametrize("options", ["", "--decoder-learned-pos", "--checkpoint-activations"])
def test_incremental_decoding_equals_the_full_pass_after_reordering(options):
    model = ours(options)[0].eval()
    source = batch(5)["net_input"]["src_tokens"]
    tokens = torch.randint(4, 31, (len(source), 6))
    assert len(source) > 2
    encoded, state = model.encoder(source), {}

    for step in range(1, 7):
        if step == 4:  # one sentence has ended
            order = torch.arange(len(source) - 1, 0, -1)
            model.decoder.reorder_incremental_state_scripting(state, order)
            encoded, tokens = model.encoder.reorder_encoder_out(encoded, order), tokens[order]
        last, _ = model.decoder(tokens[:, :step], encoded, incremental_state=state)
        full, _ = model.decoder(tokens[:, :step], encoded)
        torch.testing.assert_close(last[:, 0], full[:, -1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--cross-self-attention", "has no --cross-self-attention"),
        ("--quant-noise-pq 0.1", "has no --quant-noise-pq"),
        ("--encoder-attention-heads 3", "16 must be a multiple of --encoder-attention-heads 3"),
        ("--share-all-embeddings --decoder-embed-dim 8", "needs equal widths"),
    ],
)
def test_a_model_that_cannot_be_built_is_refused(options, message):
    with pytest.raises(OptionError, match=message):
        ours(options)


def products(options, sample):
    """The rows of each product with a layer's weights, in forward and in backward."""
    model, criterion = ours(f"--dropout 0.1 {options}")
    rows = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.addmm.default:
                rows.append(len(args[1]))
            return func(*args, **(kwargs or {}))

    with Record():
        loss = criterion(model, sample)[0]
        forward = len(rows)
        loss.backward()
    return rows[:forward], rows[forward:]


def test_products_are_joined_skip_padding_and_are_not_replayed_needlessly():
    sample = packed(batch(5))
    sources, targets = int(sample["net_input"]["src_lengths"].sum()), sample["ntokens"]
    assert targets < sample["target"].numel()
    forward, replayed = products("--checkpoint-activations", sample)

    encoder, decoder = [sources] * 4, [targets, targets, sources, *[targets] * 4]
    assert forward == 2 * encoder + 2 * decoder
    assert replayed == 2 * decoder[:-1] + 2 * encoder[:-1]


def test_a_hook_on_one_of_the_joined_projections_still_counts():
    model, criterion = ours()
    before = criterion(model, batch(5))[0]
    values = model.encoder.layers[0].self_attn.v_proj
    with values.register_forward_hook(lambda module, args, output: output.clone()):
        torch.testing.assert_close(criterion(model, batch(5))[0], before)
    values.register_forward_hook(lambda module, args, output: output * 0)
    assert criterion(model, batch(5))[0] != before


def test_autocast_reaches_the_joined_projections():
    attention = ours()[0].encoder.layers[0].self_attn
    with torch.autocast("cpu", torch.bfloat16):
        parts = attention.project(torch.randn(6, 16), "qkv", Packing(torch.Size((2, 3))))
    assert [part.dtype for part in parts] == [torch.bfloat16] * 3
