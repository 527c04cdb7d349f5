"""Each option of our model, criterion and optimizer has the effect of the stock one's.

The top of this module must not import the plugin, so that the reference can run from it.
"""

import argparse
import dataclasses

import pytest
import torch

from fsdp_mt.checkpoint_activations.wrapper import recomputation_of
from fsdp_mt.errors import OptionError
from tests.support.compare import learnt
from tests.support.models import PRE_NORM, build, ours
from tests.support.runs import PLUGIN, parse_flags
from tests.support.toys import batch

AS_IN_STOCK = [
    *(
        f"--{side}-{option}"
        for side in ("encoder", "decoder")
        for option in ("layers 1", "embed-dim 8", "ffn-embed-dim 8", "attention-heads 4")
    ),
    *("--encoder-learned-pos", "--decoder-learned-pos", "--no-token-positional-embeddings"),
    *("--encoder-embed-path VECTORS", "--decoder-embed-path VECTORS"),
    *("--share-all-embeddings", "--share-decoder-input-output-embed", "--decoder-output-dim 8"),
    *("--activation-fn tanh", "--layernorm-embedding", "--no-scale-embedding"),
    *("--no-decoder-final-norm", "--max-source-positions 99", "--max-target-positions 99"),
    # At a rate of 1, the masks are the same here and there.
    *("--dropout 1", "--attention-dropout 1", "--activation-dropout 1", "--relu-dropout 1"),
    *("--encoder-layerdrop 1", "--decoder-layerdrop 1"),
    *("--label-smoothing 0.2", "--report-accuracy", "--ignore-prefix-size 1", "--sentence-avg"),
]
REFUSED = [
    *("--adaptive-input", "--adaptive-softmax-cutoff 10", "--base-layers 1", "--char-inputs"),
    *("--cross-self-attention", "--no-cross-attention"),
    *("--quant-noise-pq 0.1", "--quant-noise-scalar 0.1"),
    *("--encoder-layers-to-keep 0", "--decoder-layers-to-keep 0"),
    *("--encoder-xformers-att-config {}", "--decoder-xformers-att-config {}"),
]
UNDONE = ["--encoder-normalize-before", "--decoder-normalize-before", "--share-all-embeddings"]
OF_MARIAN = ["--output-bias", "--marian-positions", "--starts-from-pad", "--activation-fn swish"]
SAVERS = ["--checkpoint-activations", "--offload-activations"]
OF_ADAM = ["--lr 0.1", "--adam-betas (0.5,0.6)", "--adam-eps 0.1", "--weight-decay 0.5"]


def outcome(model, criterion):
    """All that a training step shows of a model's options."""
    weights = {name: tensor.clone() for name, tensor in learnt(model.state_dict()).items()}
    _, size, log = criterion(model, batch(5))
    figures = {key: float(value) for key, value in log.items()} | {"size": float(size)}
    return weights, figures, model.max_positions()


def stock_outcome(options):
    components = "--arch transformer --criterion label_smoothed_cross_entropy"
    return outcome(*build(f"{components} {PRE_NORM} {options}"))


def assert_differ(one, other):
    with pytest.raises(AssertionError):
        torch.testing.assert_close(one, other)


@pytest.fixture(scope="module")
def plain():
    return outcome(*ours())


@pytest.mark.parametrize("option", AS_IN_STOCK)
def test_an_option_changes_the_model_as_it_does_the_stock_one(option, plain, stock, tmp_path):
    (tmp_path / "vectors").write_text("1 16\nw3" + " 0.5" * 16 + "\n")
    option = option.replace("VECTORS", str(tmp_path / "vectors"))
    actual = outcome(*ours(option))
    torch.testing.assert_close(actual, stock(stock_outcome, option), rtol=1e-5, atol=0)
    assert_differ(actual, plain)


@pytest.mark.parametrize("option", REFUSED)
def test_what_the_model_lacks_is_refused(option):
    with pytest.raises(OptionError, match=f"has no {option.split()[0]}\\."):
        ours(option)


@pytest.mark.parametrize("option", UNDONE)
def test_an_architectures_default_can_be_undone(option):
    preset = "--arch fsdp_transformer_m2m_418m"
    undone = outcome(*ours(f"{preset} --no-{option[2:]}"))
    assert_differ(undone, outcome(*ours(preset)))


def test_the_savers_wrap_each_layer():
    for option, expected in zip(["", *SAVERS], [None, False, True], strict=True):
        model, _ = ours(option)
        for layer in (*model.encoder.layers, *model.decoder.layers):
            assert getattr(recomputation_of(layer), "offload", None) is expected


def test_export_keeps_torchs_layer_norm_where_apex_has_one(monkeypatch):
    from fairseq.modules import layer_norm

    class Apexs(torch.nn.LayerNorm):
        pass

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(layer_norm, "has_fused_layernorm", True)
    monkeypatch.setattr(layer_norm, "FusedLayerNorm", Apexs, raising=False)
    for option, expected in (("", Apexs), ("--export", torch.nn.LayerNorm)):
        norms = [m for m in ours(option)[0].modules() if isinstance(m, torch.nn.LayerNorm)]
        assert {type(norm) for norm in norms} == {expected}


def after_two_steps(options):
    from fairseq import optim

    weight = torch.nn.Parameter(torch.ones(3))
    args = parse_flags(f"nowhere --arch transformer {options}")
    optimizer = optim.build_optimizer(args, [weight])
    for grad in ([1.0, 0.1, -2.0], [0.2, 3.0, 1.0]):
        weight.grad = torch.tensor(grad)
        optimizer.step()
    return weight.detach()


@pytest.mark.parametrize("option", OF_ADAM)
def test_an_option_changes_cpu_adam_as_it_does_adam(option, stock):
    usual = "--adam-betas (0.9,0.999)"
    actual = after_two_steps(f"{PLUGIN} --optimizer cpu_adam {usual} {option}")
    torch.testing.assert_close(actual, stock(after_two_steps, f"--optimizer adam {usual} {option}"))
    assert_differ(actual, after_two_steps(f"{PLUGIN} --optimizer cpu_adam"))


@pytest.mark.parametrize("option", OF_MARIAN)
def test_each_of_marians_options_changes_the_model(option, plain):
    assert_differ(outcome(*ours(option)), plain)


def test_no_option_is_left_out():
    from fairseq.criterions import CRITERION_DATACLASS_REGISTRY
    from fairseq.optim import OPTIMIZER_DATACLASS_REGISTRY

    from fairseq_plugins.adapters.config_adapter import flag_types
    from fairseq_plugins.config.idle_options import RULES
    from fairseq_plugins.models.transformer import FsdpTransformer

    parser = argparse.ArgumentParser()
    FsdpTransformer.add_args(parser)
    configs = (
        CRITERION_DATACLASS_REGISTRY["fused_label_smoothed_cross_entropy"],
        OPTIMIZER_DATACLASS_REGISTRY["cpu_adam"],
    )
    accepted = {*flag_types(parser), *(f.name for c in configs for f in dataclasses.fields(c))}

    tried = [*AS_IN_STOCK, *REFUSED, *UNDONE, *SAVERS, *OF_MARIAN, *OF_ADAM, "--export"]
    known = {option.split()[0][2:].replace("-", "_") for option in tried}
    known |= {name for rule in RULES if rule.node == "model" for name in rule.names.split()}
    # `--fp16-adam-stats` is refused before launch, with the other such checks.
    assert accepted - known == {"_name", "help", "fp16_adam_stats"}
