"""`train --show-config` prints every key, as a recipe that gives the same run."""

import re

import pytest
import yaml
from fairseq.models import ARCH_MODEL_REGISTRY

from fairseq_plugins.config.flat_options import option_types
from fairseq_plugins.config.nodes import as_dict
from fairseq_plugins.launch.recipe_runs import compose_recipe
from fsdp_mt_cli.main import main
from tests.support.commands import RECIPES


@pytest.fixture
def show(tmp_path, monkeypatch, capsys):
    def run(command):
        main(["train", *command.split(), "--show-config"])
        assert not list(tmp_path.iterdir())
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return run


@pytest.mark.slow
def test_the_output_has_every_key_and_is_the_same_recipe(show, tmp_path):
    overrides = "task.source_lang=no checkpoint.save_dir=1e3 task.eval_bleu_args={beam:2}"
    (tmp_path / "mine.yaml").write_text(text := show(f"tiny {overrides}"))
    assert "${" not in text
    shown = yaml.safe_load(re.sub(r"(?m)^  # ", "  ", text))
    assert shown["task"]["data"] == "???"
    assert shown["model"].keys() > option_types(ARCH_MODEL_REGISTRY["fsdp_transformer"]).keys()
    for name, node in as_dict(compose_recipe(RECIPES / "tiny.yaml", overrides.split())).items():
        for key, value in (node or {}).items():
            assert shown[name].get(key) == value, key
            assert key in shown[name] or key == "_name"

    changes = ["optimization.lr=0.5", "dataset.max_tokens=77", "common.seed=9", "memory=shard"]
    expected = as_dict(compose_recipe(RECIPES / "tiny.yaml", [*overrides.split(), *changes]))
    again = as_dict(compose_recipe(tmp_path / "mine.yaml", changes))
    assert again.pop("model").items() >= expected.pop("model").items()
    assert again == expected


@pytest.mark.slow
def test_a_sweep_shows_each_run_with_the_values_that_others_imply(show):
    options = "fsdp.cuda_graph=true fsdp.recompute_policy=all dataset.max_tokens_valid=5"
    runs = list(yaml.safe_load_all(show(f"tiny -m memory=shard common.seed=1,2 {options}")))
    assert [run["common"]["seed"] for run in runs] == [1, 2]
    assert runs[1]["checkpoint"]["save_dir"].startswith("checkpoints/seed-2_")
    assert (runs[0]["fsdp"]["row_width"], runs[0]["fsdp"]["keep_on_device"]) == (128, "whole")
    assert runs[0]["model"]["checkpoint_activations"] is True
    assert runs[0]["dataset"]["max_tokens_valid"] == 5
