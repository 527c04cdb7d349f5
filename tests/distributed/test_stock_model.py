"""`fsdp_transformer` and our criterion, against the stock ones."""

import pytest
import torch

from tests.support.compare import learnt, relative_error
from tests.support.models import POST_NORM, PRE_NORM, build, ours
from tests.support.toys import batch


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


def stock_attention():
    model, _ = build(f"--arch transformer {PRE_NORM}")
    return model.eval()(**batch(5)["net_input"])[1]["attn"][0].detach()


def test_attention_for_alignments_equals_the_stock_one(stock):
    model, _ = ours()
    model.make_generation_fast_(need_attn=True)
    attention = model(**batch(5)["net_input"])[1]["attn"][0]
    torch.testing.assert_close(attention, stock(stock_attention))
