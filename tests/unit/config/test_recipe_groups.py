"""Config groups, in `fsdp-mt` and in plain Hydra, and the recipes released without them."""

import shutil
import sys

import pytest
from fairseq.dataclass.initialize import add_defaults
from fairseq.models import ARCH_MODEL_REGISTRY
from fairseq_cli import hydra_train
from omegaconf import OmegaConf

from fairseq_plugins.launch.preflight import check_run
from fairseq_plugins.launch.recipe_runs import compose_recipe
from fsdp_mt.errors import OptionError
from tests.support.commands import RECIPES, REPO, USER_DIR

RELEASED = REPO / "tests" / "fixtures" / "released_recipes"

# ddp_backend, checkpoint_activations, cpu_offload, offload_activations, pipeline, optimizer
MEMORY = {
    "replicate": ("pytorch_ddp", False, False, False, False, "adam"),
    "shard": ("fully_sharded", False, False, False, False, "adam"),
    "recompute": ("fully_sharded", True, False, False, False, "adam"),
    "offload": ("fully_sharded", True, True, False, False, "cpu_adam"),
    "offload_all": ("fully_sharded", True, True, True, False, "cpu_adam"),
    "offload_whole": ("fully_sharded", True, True, False, False, "cpu_adam"),
    "pipeline": ("pytorch_ddp", False, False, False, True, "adam"),
}


def memory_of(cfg):
    distributed = cfg.distributed_training
    return (
        distributed.ddp_backend,
        bool(cfg.model.get("checkpoint_activations")),
        distributed.cpu_offload,
        bool(cfg.model.get("offload_activations")),
        distributed.pipeline_model_parallel,
        cfg.optimizer._name,
    )


def assert_same_but_for_the_bar(now, then):
    """Without a format, the log has the lines of `simple`, and a terminal gets a bar too."""
    assert now.common.log_format is None
    now.common.log_format = "simple"
    assert OmegaConf.to_container(now) == OmegaConf.to_container(then)


def ours(recipe, overrides):
    return compose_recipe(recipe, overrides.split())


@pytest.fixture
def plain(monkeypatch, tmp_path):
    """What `fairseq-hydra-train` composes."""
    monkeypatch.chdir(tmp_path)
    composed = []

    def keep(cfg):
        add_defaults(cfg)
        composed.append(OmegaConf.to_container(cfg, resolve=True, enum_to_str=True))

    monkeypatch.setattr(hydra_train, "_hydra_main", keep)
    monkeypatch.setattr("logging.config.dictConfig", lambda config: None)

    def compose(recipe, overrides):
        where = [f"--config-dir={recipe.parent}", f"--config-name={recipe.stem}"]
        monkeypatch.setattr(sys, "argv", ["fairseq-hydra-train", *where, *overrides.split()])
        hydra_train.cli_main()
        return OmegaConf.create(composed.pop())

    return compose


@pytest.fixture(params=["fsdp-mt", "plain Hydra"])
def compose(request):
    return ours if request.param == "fsdp-mt" else request.getfixturevalue("plain")


@pytest.mark.parametrize("name", ["tiny", "multi30k", "pipeline"])
@pytest.mark.slow
def test_a_released_recipe_keeps_its_values(name, compose):
    overrides = "task.data=DIR +model.offload_activations=true"
    now, then = (compose(folder / f"{name}.yaml", overrides) for folder in (RECIPES, RELEASED))
    assert_same_but_for_the_bar(now, then)


@pytest.mark.parametrize(
    "overrides",
    [
        "model=fsdp_transformer_big optimizer=adam task.lang_pairs=en-de,en-fr common.bf16=true",
        "model=transformer_iwslt_de_en ~model.dropout distributed_training.cpu_offload=false",
    ],
)
@pytest.mark.slow
def test_released_overrides_keep_their_meaning(overrides):
    now, then = (ours(folder / "tiny.yaml", overrides) for folder in (RECIPES, RELEASED))
    assert_same_but_for_the_bar(now, then)
    assert f"model={now.model._name} " in overrides


def test_each_architecture_and_strategy_has_its_file():
    architectures = {name for name in ARCH_MODEL_REGISTRY if name.startswith("fsdp_transformer")}
    assert {path.stem for path in (RECIPES / "model").iterdir()} == architectures
    assert {path.stem for path in (RECIPES / "memory").iterdir()} == set(MEMORY)


@pytest.mark.parametrize("memory", MEMORY)
@pytest.mark.slow
def test_a_memory_strategy_passes_the_checks(memory, prepared):
    cfg = ours(RECIPES / "tiny.yaml", f"memory={memory} task.data={prepared} common.cpu=true")
    assert memory_of(cfg) == MEMORY[memory]
    check_run(cfg)


def test_a_recipe_elsewhere_has_the_groups_and_its_own_values_win(compose, tmp_path):
    recipe = tmp_path / "tiny.yaml"  # which also hides ours of that name
    text = (RECIPES / "tiny.yaml").read_text()
    recipe.write_text(text + "task: {data: mine, decoder_langtok: false}\ncommon: {seed: 5}\n")
    cfg = compose(recipe, "model=fsdp_transformer_big memory=shard precision=fp16")
    assert (cfg.model._name, memory_of(cfg)) == ("fsdp_transformer_big", MEMORY["shard"])
    assert (cfg.common.fp16, cfg.common.bf16, cfg.common.seed) == (True, False, 5)
    assert (cfg.task.data, cfg.task.decoder_langtok) == ("mine", False)
    assert (cfg.task.encoder_langtok, cfg.common.user_dir) == ("src", str(USER_DIR))


def test_plain_hydra_keeps_paths_as_typed(plain):
    cfg = plain(
        RECIPES / "tiny.yaml", "task.data=2026_12_27 checkpoint.save_dir=true common.seed=1_0"
    )
    assert (cfg.task.data, cfg.checkpoint.save_dir, cfg.common.seed) == ("2026_12_27", "true", 10)


def test_a_recipe_without_groups_takes_them_too(compose):
    plus = "" if compose is ours else "+"
    choices = ("model=fsdp_transformer_big", "memory=replicate", "precision=fp32")
    cfg = compose(RELEASED / "multi30k.yaml", " ".join(plus + choice for choice in choices))
    assert (cfg.model._name, memory_of(cfg)) == ("fsdp_transformer_big", MEMORY["replicate"])
    assert not cfg.common.bf16


def test_a_users_own_options_join_the_groups(compose, tmp_path):
    shutil.copy(RECIPES / "tiny.yaml", tmp_path)
    for group, text in {"model": "_name: transformer", "precision": "common: {amp: true}"}.items():
        package = "_group_" if group == "model" else "_global_"
        (tmp_path / group).mkdir()
        (tmp_path / group / "mine.yaml").write_text(f"# @package {package}\n{text}\n")
    cfg = compose(tmp_path / "tiny.yaml", "model=mine precision=mine memory=shard")
    assert (cfg.model._name, cfg.common.amp) == ("transformer", True)
    assert memory_of(cfg) == MEMORY["shard"]


def test_our_model_takes_the_place_of_a_users_own(compose, tmp_path):
    (tmp_path / "model").mkdir()
    own = "# @package _group_\n_name: fsdp_transformer_tiny\nencoder_layers: 1\n"
    (tmp_path / "model" / "mine.yaml").write_text(own)
    recipe = tmp_path / "tiny.yaml"
    recipe.write_text((RECIPES / "tiny.yaml").read_text().replace("fsdp_transformer_tiny", "mine"))
    cfg = compose(recipe, "task.data=DIR model=fsdp_transformer_big")
    assert (cfg.model._name, cfg.model.get("encoder_layers", 6)) == ("fsdp_transformer_big", 6)


def test_a_model_override_wins_over_the_name_in_the_recipe_itself(tmp_path):
    text = (RECIPES / "tiny.yaml").read_text().replace("dropout: 0.1", "_name: transformer")
    (tmp_path / "mine.yaml").write_text(text)
    cfg = ours(tmp_path / "mine.yaml", "model=fsdp_transformer_big")
    assert cfg.model._name == "fsdp_transformer_big"


@pytest.mark.parametrize("text", ["", "- a list", "defaults: tiny"])
def test_a_file_that_is_no_recipe_is_refused(text, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(OptionError, match="is no recipe"):
        ours(tmp_path / "mine.yaml", "")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("memory=ofload", "Available options: offload offload_all"),
        ("precision=bf16,fp32", "add --multirun"),
        ("model=fsdp_transformer_big,fsdp_transformer_tiny", "add --multirun"),
        ("task.lang_pairs=en-de,en-fr optimization.lr=0.1,0.3", "^optimization.lr=0.1,0.3 has sev"),
        ("task.lang_pairs=en-de,en-fr model.dropout=much", "takes float values"),
        ("memmory=shard", "Did you mean memory?"),
    ],
)
def test_a_bad_choice_is_refused(override, message):
    with pytest.raises(OptionError, match=message.replace("?", r"\?")):
        ours(RECIPES / "tiny.yaml", override)


def test_other_hydra_programs_get_no_groups(tmp_path):
    from hydra.experimental import compose, initialize_config_dir

    (tmp_path / "app.yaml").write_text("precision: 32\n")
    with initialize_config_dir(str(tmp_path)):
        assert compose("app", ["precision=16"]).precision == 16
