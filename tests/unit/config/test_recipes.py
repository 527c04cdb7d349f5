"""The architectures, and the configs that the recipes and their overrides give."""

import pytest
import torch

from fairseq_plugins.launch.recipe_runs import compose_recipe
from fsdp_mt.errors import OptionError
from tests.support.commands import RECIPES
from tests.support.runs import PLUGIN, parse
from tests.support.toys import toy_task

# layers, width, feed-forward width, heads
SIZES = {
    "fsdp_transformer": (6, 512, 2048, 8),
    "fsdp_transformer_tiny": (4, 128, 256, 4),
    "fsdp_transformer_base": (6, 512, 2048, 8),
    "fsdp_transformer_big": (6, 1024, 4096, 16),
    "fsdp_transformer_m2m_418m": (12, 1024, 4096, 16),
    "fsdp_transformer_m2m_1_2b": (24, 1024, 8192, 16),
    "fsdp_transformer_m2m_12b": (24, 4096, 16384, 16),
}


def compose(*overrides):
    return compose_recipe(RECIPES / "tiny.yaml", ["task.data=DIR", *overrides])


def model_options(arch, way):
    from omegaconf import OmegaConf

    if way == "flags":
        return parse(f"nowhere {PLUGIN} --arch {arch}").model
    if way == "fsdp-mt train":
        return compose(f"model._name={arch}").model
    node = OmegaConf.create({"_name": arch})  # as fairseq-hydra-train passes it on
    OmegaConf.set_struct(node, True)
    return node


def build(options, vocabulary=31):
    with torch.device("meta"):
        return toy_task(vocabulary).build_model(options)


@pytest.mark.parametrize("way", ["flags", "fsdp-mt train", "plain Hydra"])
@pytest.mark.parametrize("arch", SIZES)
@pytest.mark.slow
def test_an_architecture_has_its_sizes_and_m2m_100s_layout(arch, way):
    model = build(model_options(arch, way))
    for stack in (model.encoder, model.decoder):
        layer = stack.layers[-1]
        ffn, width = layer.fc1.weight.shape
        assert (len(stack.layers), width, ffn, layer.self_attn.num_heads) == SIZES[arch]
        assert layer.normalize_before
        assert stack.layer_norm is not None
        assert stack.layernorm_embedding is None
        assert stack.embed_scale == width**0.5
        assert type(stack.embed_positions).__name__ == "SinusoidalPositionalEmbedding"


def test_the_m2m_presets_tie_their_embeddings():
    model = build(model_options("fsdp_transformer_m2m_418m", "flags"))
    assert model.encoder.embed_tokens.weight is model.decoder.output_projection.weight


def test_overrides_need_no_plus_and_reach_what_refers_to_them():
    cfg = compose(
        "model.encoder.layers=3",
        "model.decoder_layers=1",
        "+model.encoder_embed_dim=64",
        "task.lang_pairs=en-de,en-fr",
        "task.data=/a folder/with (marks)",
        "optimization.lr=0.5",
        "dataset.max_tokens=77",
        "common.seed=9",
        "optimizer=adam",
        "optimizer.adam_betas=(0.8, 0.9)",
        r"fsdp.freeze=^encoder\.(layers|embed)",
    )
    model = build(cfg.model)
    assert (len(model.encoder.layers), len(model.decoder.layers), model.decoder.embed_dim) == (
        3,
        1,
        64,
    )
    assert (cfg.task.lang_pairs, cfg.task.data) == ("en-de,en-fr", "/a folder/with (marks)")
    assert (cfg.optimizer._name, cfg.optimizer.adam_betas) == ("adam", "(0.8, 0.9)")
    assert cfg.optimizer.lr == cfg.lr_scheduler.lr == [0.5]
    assert (cfg.dataset.max_tokens_valid, cfg.task.seed) == (77, 9)
    assert cfg.fsdp.freeze == r"^encoder\.(layers|embed)"


def test_a_recipe_can_use_a_stock_architecture():
    model = build(compose("model=transformer_iwslt_de_en").model)
    assert model.encoder.layers[0].fc1.weight.shape == (1024, 512)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimization.max_updates=5", "Did you mean optimization.max_update?"),
        ("optimisation.lr=1", "Did you mean optimization.lr?"),
        ("task.sampling_temprature=5", "Did you mean task.sampling_temperature?"),
        ("model.encoder_layer=2", "Did you mean encoder_layers?"),
        ("model.dropout=much", "takes float values"),
        ("model._name=fsdp_transformer_tny", "Did you mean fsdp_transformer_tiny?"),
        ("dataset.max_tokens=many", "dataset.max_tokens can't be 'many'"),
        ("distributed_training.ddp_backend=fsdp", "fully_sharded"),
        ("max_update", "Write KEY=VALUE"),
    ],
)
@pytest.mark.slow
def test_a_bad_override_is_refused(override, message):
    with pytest.raises(OptionError) as refusal:
        compose(override)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "vocabulary", "millions"),
    [("wmt16_en_de_big", 32768, 210), ("deep_30l", 8000, 890), ("m2m_12b", 128112, 11800)],
)
def test_a_recipe_has_its_models_size(name, vocabulary, millions):
    model = build(compose_recipe(RECIPES / f"{name}.yaml", []).model, vocabulary)
    assert sum(p.numel() for p in model.parameters()) / 1e6 == pytest.approx(millions, rel=0.005)
