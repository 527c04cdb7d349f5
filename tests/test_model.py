"""`fsdp_transformer` and our criterion, against the stock ones."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fsdp_mt.errors import OptionError
from fsdp_mt.nn.packing import Packing
from tests.compare import learnt, relative_error
from tests.mixes import batch, toy_task
from tests.runs import PLUGIN, SMALL, parse_flags

PRE_NORM = "--encoder-normalize-before --decoder-normalize-before"
POST_NORM = "--no-encoder-normalize-before --no-decoder-normalize-before"


def build(options, vocabulary=31):
    args = parse_flags(f"nowhere {SMALL} --dropout 0 {options}")
    task = toy_task(vocabulary)
    torch.manual_seed(0)
    return task.build_model(args), task.build_criterion(args)


def ours(options="", vocabulary=31):
    components = "--arch fsdp_transformer --criterion fused_label_smoothed_cross_entropy"
    return build(f"{PLUGIN} {components} {options}", vocabulary)


def results(model, criterion):
    sample = batch(5)
    loss, size, log = criterion(model, sample)
    loss.backward()
    grads = {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
    logits = model(**sample["net_input"])[0].detach()
    return logits, {key: float(value) for key, value in log.items()} | {"size": size}, grads


def stock_results(options):
    model, criterion = build(
        f"--arch transformer --criterion label_smoothed_cross_entropy {options}"
    )
    initial = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with torch.no_grad():  # so that biases and norms are not all zeros and ones
        for param in model.parameters():
            param += torch.randn_like(param) / 10
    return initial, model.state_dict(), results(model, criterion)


@pytest.mark.parametrize(
    ("only_stock", "only_ours", "both"),
    [
        (PRE_NORM, "", "--share-all-embeddings --label-smoothing 0.2"),
        (PRE_NORM, "", "--report-accuracy --ignore-prefix-size 1 --sentence-avg"),
        ("", POST_NORM, "--label-smoothing 0.1 --activation-fn gelu --no-scale-embedding"),
        (PRE_NORM, "", "--encoder-learned-pos --decoder-learned-pos --layernorm-embedding"),
        (PRE_NORM, "", "--decoder-embed-dim 24 --decoder-output-dim 8 --no-decoder-final-norm"),
        (PRE_NORM, "", "--no-token-positional-embeddings --share-decoder-input-output-embed"),
    ],
)
def test_logits_loss_and_gradients_equal_the_stock_ones(only_stock, only_ours, both, stock):
    initial, weights, (logits, log, grads) = stock(stock_results, f"{only_stock} {both}")
    model, criterion = ours(f"{only_ours} {both}")
    torch.testing.assert_close(learnt(model.state_dict()), learnt(initial), rtol=0, atol=0)
    model.load_state_dict(weights, strict=True)

    our_logits, our_log, our_grads = results(model, criterion)
    torch.testing.assert_close(our_logits, logits, rtol=1e-5, atol=1e-5)
    assert our_log == pytest.approx(log, rel=1e-6)
    assert relative_error(our_grads, grads) < 1e-5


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


def stock_attention():
    model, _ = build(f"--arch transformer {PRE_NORM}")
    return model.eval()(**batch(5)["net_input"])[1]["attn"][0].detach()


def test_attention_for_alignments_equals_the_stock_one(stock):
    model, _ = ours()
    model.make_generation_fast_(need_attn=True)
    attention = model(**batch(5)["net_input"])[1]["attn"][0]
    torch.testing.assert_close(attention, stock(stock_attention))


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def test_the_criterion_never_holds_all_logits():
    vocabulary, shape = 3000, (100, 20)
    model, criterion = ours(vocabulary=vocabulary)
    tokens = torch.randint(4, vocabulary, shape)
    inputs = {"src_tokens": tokens, "src_lengths": None, "prev_output_tokens": tokens}
    with LargestTensor() as largest:
        loss, _, _ = criterion(model, {"net_input": inputs, "target": tokens, "ntokens": 1})
        loss.backward()
    assert largest.elements < math.prod(shape) * vocabulary / 7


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


def test_the_criterion_refuses_a_model_without_an_output_projection():
    model, criterion = build(
        f"{PLUGIN} --arch transformer --adaptive-softmax-cutoff 10,20 "
        "--criterion fused_label_smoothed_cross_entropy"
    )
    with pytest.raises(OptionError, match="plain output projection"):
        criterion(model, batch(0))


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


def packed(sample, rows=None):
    """The sample as the trainer hands it to the task."""
    from fairseq_plugins.training.uploading import Packer, upload

    cpu = torch.device("cpu")
    return upload(Packer(1, cpu, rows)(sample), cpu, torch.float32)[0]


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
